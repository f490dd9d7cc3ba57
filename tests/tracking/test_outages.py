import os
import subprocess
import sys

import psutil
import pytest

from support.jobs import ROOT, wait_until
from support.journals import Attempt, each_once
from support.mlflow_server import Proxy, points, runs
from wellcar.cli import main
from wellcar.tracking.relay.process import lock


def delivered(server, on_server):
    (run,) = runs(server.client, on_server["experiment"])
    return run.info.status, points(server.client, run.info.run_id, "batch_loss")


def test_a_server_that_is_down_throughout_gets_everything_from_sync(server, on_server, tmp_path, capsys):
    with Proxy(server, listening=False) as proxy:
        job = Attempt(tmp_path, **{**on_server, "mlflow_uri": proxy.uri}, tracking_timeout="2s")
        job.steps(1, 1500)
        job.model()
        wait_until(lambda: job.receipt().error)
        assert not job.end(seconds=None)
        said = capsys.readouterr().err
        assert "MLflow has not confirmed 1,50" in said
        assert "points, model, the run's status: " in said
        assert f"wellcar sync {tmp_path}" in said
        proxy.listen()
        assert main(["sync", str(tmp_path)]) == 0
        assert delivered(server, on_server) == ("FINISHED", each_once(1, 1500))
        proxy.requests.clear()
        assert main(["sync", str(tmp_path)]) == 0
        assert not proxy.requests
        # Even with no memory of what it sent, sync adds nothing.
        (tmp_path / "tracking/mlflow.json").unlink()
        assert main(["sync", str(tmp_path)]) == 0
    assert delivered(server, on_server) == ("FINISHED", each_once(1, 1500))


def test_errors_and_lost_replies_leave_each_point_once(server, on_server, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")  # If it were obeyed, no error would be seen.
    with Proxy(server) as proxy:
        proxy.faults["runs/create"] = "lose the reply"
        job = Attempt(tmp_path, **{**on_server, "mlflow_uri": proxy.uri})
        wait_until(lambda: job.receipt().details)
        for turn, fault in enumerate([429, 503, "lose the reply"]):
            proxy.faults["log-batch"] = fault
            proxy.requests.clear()
            job.steps(turn * 100 + 1, turn * 100 + 100)
            wait_until(lambda fault=fault: fault in [request[1] for request in proxy.requests])
        proxy.faults.clear()
        assert job.end()
    assert delivered(server, on_server) == ("FINISHED", each_once(1, 300))
    assert capsys.readouterr().err.count("Training goes on") == 1


def test_a_server_that_is_killed_and_comes_back_is_caught_up(server, on_server, tmp_path):
    job = Attempt(tmp_path, **on_server)
    job.steps(1, 100)
    wait_until(lambda: job.receipt().sent >= 100)
    server.kill()
    try:
        job.steps(101, 200)
        wait_until(lambda: job.receipt().error)
    finally:
        server.start()
    job.steps(201, 300)
    assert job.end()
    assert delivered(server, on_server) == ("FINISHED", each_once(1, 300))


def test_a_server_that_never_answers_holds_up_neither_the_job_nor_another_tracker(server, on_server, tmp_path, capsys):
    with Proxy(server) as proxy:
        proxy.faults[""] = "hang"
        job = Attempt(tmp_path, **{**on_server, "mlflow_uri": proxy.uri}, trackers="mlflow,tensorboard")
        job.steps(1, 50)
        wait_until(lambda: proxy.requests and job.receipt("tensorboard").sent >= 50)
        assert main(["sync", str(tmp_path)]) == 2
        assert "still running" in capsys.readouterr().err
        assert not job.end(seconds=1)
        assert "MLflow has not confirmed" in capsys.readouterr().err
        wait_until(lambda: idle(tmp_path, "mlflow") and idle(tmp_path, "tensorboard"))
        assert main(["sync", str(tmp_path), "--mlflow_uri", server.uri]) == 0
    assert delivered(server, on_server) == ("FINISHED", each_once(1, 50))


@pytest.mark.timeout(200)
def test_a_refused_login_is_not_waited_for(server, on_server, tmp_path, capsys):
    with Proxy(server) as proxy:
        proxy.faults[""] = 401
        assert not Attempt(tmp_path, **{**on_server, "mlflow_uri": proxy.uri}).end(seconds=3600)
    assert "401" in capsys.readouterr().err


def test_the_relay_is_out_of_reach_of_ctrl_c_and_dies_with_its_job(tmp_path):
    program = (
        "import pathlib, sys; sys.path.insert(0, sys.argv[1]); from support.journals import Attempt; "
        "job = Attempt(pathlib.Path('.'), trackers='tensorboard'); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program, ROOT / "tests"], cwd=tmp_path, stdin=subprocess.PIPE) as job:
        wait_until((tmp_path / "tracking/tensorboard.json").exists)
        (courier,) = psutil.Process(job.pid).children()
        assert os.getsid(courier.pid) != os.getsid(job.pid)
        job.kill()
    wait_until(lambda: idle(tmp_path, "tensorboard"))


def idle(output, tracker):
    try:
        lock(output, tracker).close()
    except BlockingIOError:
        return False
    return True
