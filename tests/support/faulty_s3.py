"""moto's S3 on loopback, behind a proxy that can answer 503, refuse calls, only list, cut bodies, or say nothing."""

import contextlib
import http.client
import logging
import math
import re
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from moto.server import ThreadedMotoServer

CREDENTIALS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
MANIFEST = re.compile(r"step-(\d+)-\d+\.json$")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        s3, body = self.server.s3, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = s3.fault()
        if fault == "silent" or (fault == "only lists" and "list-type" not in self.path):
            self.close_connection, s3.is_waited_for = True, True
            while s3.fault():
                time.sleep(0.05)
        elif fault == "503":
            self.send(503, [], b"<Error><Code>SlowDown</Code><Message>Reduce your request rate</Message></Error>")
        elif fault == "refuses all" or (fault == "refuses writes" and self.command not in ("GET", "HEAD")):
            self.send(403, [], b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")
        else:
            with contextlib.closing(http.client.HTTPConnection(*s3.moto.get_host_and_port())) as moto:
                headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                moto.request(self.command, self.path, body, headers)
                response = moto.getresponse()
                if self.command == "PUT" and MANIFEST.search(self.path):
                    s3.count_a_checkpoint()
                content = response.read()
                if "Range" in self.headers:
                    s3.ranges.append((self.path, self.headers["Range"]))
                    if s3.bodies_to_cut > 0:
                        s3.bodies_to_cut -= 1
                        self.close_connection, content = True, content[: len(content) // 2]
                self.send(response.status, response.getheaders(), content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def send(self, status, headers, body):
        with contextlib.suppress(OSError):
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)


class FaultyS3:
    is_waited_for = False
    bodies_to_cut = 0

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self.moto.start()
        direct = "http://{}:{}".format(*self.moto.get_host_and_port())
        self._client = boto3.client("s3", "us-east-1", endpoint_url=direct, **CREDENTIALS)
        self._bucket = uuid.uuid4().hex
        self._client.create_bucket(Bucket=self._bucket)
        self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._proxy.s3 = self
        threading.Thread(target=self._proxy.serve_forever, args=(0.05,), daemon=True).start()
        self.url = f"s3://{self._bucket}/checkpoints"
        self.data_url = f"s3://{self._bucket}/data"
        self.ranges = []
        self.env = {name.upper(): value for name, value in CREDENTIALS.items()} | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._proxy.server_port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.fail(None)
        return self

    def __exit__(self, *_):
        self.fail(None)
        self._proxy.shutdown()
        self._proxy.server_close()
        self.moto.stop()

    def fail(self, fault, seconds=math.inf, after_checkpoints=0):
        self._fault, self._seconds, self._to_go, self._began = fault, seconds, after_checkpoints, time.monotonic()

    def fault(self):
        return self._fault if self._to_go <= 0 and time.monotonic() - self._began < self._seconds else None

    def count_a_checkpoint(self):
        if self._to_go > 0:
            self._to_go, self._began = self._to_go - 1, time.monotonic()

    def put(self, name, content):
        """An object below `data_url`."""
        self._client.put_object(Bucket=self._bucket, Key=f"data/{name}", Body=content)

    def delete(self, name):
        self._client.delete_object(Bucket=self._bucket, Key=f"data/{name}")

    def stored_steps(self):
        keys = [item["Key"] for item in self._client.list_objects_v2(Bucket=self._bucket).get("Contents", [])]
        return sorted(int(found[1]) for found in map(MANIFEST.search, keys) if found)
