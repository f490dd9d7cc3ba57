"""How long a finished job waits for its model."""

import os
import threading
import time

import pytest

from support.azureml_service import AzureML
from support.jobs import wait_until
from support.journals import Attempt
from support.mlflow_server import Proxy
from wellcar.base import console

TRACKERS = """
import subprocess, sys, time
import wellcar

READER = '''
import pathlib, sys, time
with open(sys.stdin.readline().strip(), "rb") as file:
    while file.read(1 << 20) and not pathlib.Path("enough").exists():
        time.sleep(0.05)
'''

class Service(wellcar.Tracker):
    # As W&B does, it uploads at the end, from another process.
    buffers = True

    def open(self):
        self.service = subprocess.Popen([sys.executable, "-c", READER], stdin=subprocess.PIPE, text=True)

    def close(self):
        self.service.communicate(str(self.run.output / "model/model.pth"))

class Moves(Service):
    def log_artifact(self, path, role):
        self.close()

class Fails(wellcar.Tracker):
    def log_artifact(self, path, role):
        with open(path / "model.pth", "rb") as file:
            file.read(4 << 20)
        raise OSError("503")

class Stalls(wellcar.Tracker):
    def log_artifact(self, path, role):
        with open(path / "model.pth", "rb") as file:
            file.read(4 << 20)
        time.sleep(3600)
"""


def finished(job, size):
    job.model()
    os.truncate(job.output / "model/model.pth", size)
    job.journal.artifact(job.output / "model", "model")
    job.append("status", status="finished", message="")


def as_default(job):
    """The job's short tracking_timeout stands for the default one."""
    job.settings.model_fields_set.discard("tracking_timeout")


@pytest.fixture
def uploading(tmp_path, monkeypatch):
    """A finished job whose model of a terabyte has begun to move, unless it waits for `close`."""

    def uploading(tracker, timeout):
        job = Attempt(tmp_path / "out", trackers=f"mine.py:{tracker}", tracking_timeout=timeout)
        finished(job, 1 << 40)
        wait_until(lambda: job.receipt(tracker).attempt if tracker == "Service" else job.receipt(tracker).moved_at)
        return job

    (tmp_path / "mine.py").write_text(TRACKERS)
    monkeypatch.chdir(tmp_path)
    return uploading


def test_slow_uploads_outlast_the_timeout_and_end_with_the_description(server, on_server, tmp_path, monkeypatch):
    with AzureML(tmp_path) as service, Proxy(server) as proxy:
        step = service.add_run("step")
        for name, value in service.environment(step, mlflow=True).items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        settings = {**on_server, "mlflow_uri": proxy.uri, "log_to_parent": False, "tracking_timeout": 6}
        job = Attempt(tmp_path / "outputs", offered=["azureml"], register_model="slow", **settings)
        as_default(job)
        wait_until(lambda: job.receipt().sent and job.receipt("azureml").sent)
        service.slow = proxy.slow
        proxy.slow.set()
        finished(job, 40 << 20)
        deadline = time.monotonic() + 6
        threading.Timer(6.5, proxy.slow.clear).start()
        assert job.relay.finish()
    assert min(job.receipt(name).moved_at for name in ("mlflow", "azureml")) > deadline
    assert len(server.client.search_model_versions("name = 'slow'")) == len(service.models["slow"]) == 1
    assert [path.rpartition("/")[2] for path, *_ in proxy.requests if "/model/" in path] == ["model.pth", "model.json"]
    assert [(name, len(data)) for name, data in step.files.items()] == [
        ("model/model.pth", 40 << 20),
        ("model/model.json", 18),
    ]
    assert not service.refusals


def test_an_upload_by_the_clients_own_process_counts(uploading, tmp_path):
    job = uploading("Service", 3)
    as_default(job)
    threading.Timer(3.5, (tmp_path / "enough").touch).start()
    assert job.relay.finish()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("tracker", ["Fails", "Stalls"])
def test_an_upload_that_gets_nowhere_is_given_up(uploading, tracker):
    job = uploading(tracker, 3 if tracker == "Fails" else 0.5)
    as_default(job)
    assert not job.relay.finish()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("limit", ["the user's", "a stop's", "Ctrl-C"])
def test_a_moving_upload_is_cut_short_by(uploading, limit, monkeypatch):
    def interrupt(message):
        if "as long as" in message:
            raise KeyboardInterrupt

    job = uploading("Moves", 1.5)
    if limit != "the user's":
        as_default(job)
    if limit == "Ctrl-C":
        monkeypatch.setattr(console, "say", interrupt)
    assert not job.relay.finish(0.3 if limit == "a stop's" else None)
