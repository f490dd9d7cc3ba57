"""A real `mlflow server`, and a proxy in front of it that can be made to misbehave."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.jobs import free_port, wait_until


class MlflowServer:
    """`with MlflowServer(folder) as server:` gives `server.uri` and `server.client`. Starting one takes seconds."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        from mlflow import MlflowClient

        self.start()
        self.client = MlflowClient(self.uri, self.uri)
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{self.folder}/server.db"]
        with open(self.folder / "server.log", "a") as log:
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, start_new_session=True)
        wait_until(self._answers)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "server.log").read_text()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except OSError:
                time.sleep(0.2)
                return False


def runs(client, experiment):
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id]) if found else []


def points(client, run_id, name):
    """Every stored (step, value), by step. A point that is there twice is here twice."""
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, name))


def read_body(handler, slow):
    """At 2 MB/s while the event `slow` is set."""
    left, parts = int(handler.headers.get("Content-Length", 0)), []
    while left and (part := handler.rfile.read(min(left, 100_000))):
        parts.append(part)
        left -= len(part)
        time.sleep(0.05 if left and slow.is_set() else 0)
    return b"".join(parts)


class Proxy:
    """Forwards to a server. `faults` maps a path's regex to an HTTP status, "hang" or "lose the reply".

    With `listening=False` its port refuses connections until `listen()`. `latency` is in seconds. A batch that
    holds the bytes `refused` gets a 400. While `slow` is set, a file arrives at 2 MB/s.
    """

    def __init__(self, server, *, listening=True, latency=0.0):
        self.faults, self.requests, self.latency = {}, [], latency
        self.refused, self.slow = None, threading.Event()
        self._closed, self._serving = threading.Event(), False
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Forwarder, bind_and_activate=False)
        self._http.proxy, self._http.target = self, server.port
        self._http.handle_error = lambda *args: None
        self._http.request_queue_size = 64
        self._http.server_bind()
        self.uri = f"http://127.0.0.1:{self._http.server_port}"
        if listening:
            self.listen()

    def listen(self):
        self._http.server_activate()
        self._serving = True
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._closed.set()
        if self._serving:
            self._http.shutdown()
        self._http.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def forward(self):
        proxy, body = self.server.proxy, read_body(self, self.server.proxy.slow)
        fault = next((fault for path, fault in list(proxy.faults.items()) if re.search(path, self.path)), None)
        if proxy.refused and proxy.refused in body and "log-batch" in self.path:
            fault = 400
        proxy.requests.append((self.path, fault, dict(self.headers)))
        time.sleep(proxy.latency)
        if fault == "hang":
            proxy._closed.wait()
        elif isinstance(fault, int):
            self.send_error(fault)
        else:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                data = reply.read()
            if fault == "lose the reply":
                self.connection.shutdown(socket.SHUT_RDWR)
                return
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.getheader("Content-Type", "application/json"))
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *args):
        pass
