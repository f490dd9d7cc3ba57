"""The real entrypoint and the library Trainer, from the first step to the tracker."""

import os
import re
import shutil
import subprocess
import sys

from support import toy
from support.jobs import start, wait_until, wellcar
from support.mlflow_server import Proxy, points, runs


def test_a_job_survives_a_kill_a_clean_machine_and_a_server_that_never_answers(server, on_server, tmp_path):
    with Proxy(server) as proxy:
        job = toy.toy_job(tmp_path) | on_server | {"trackers": "mlflow", "mlflow_uri": proxy.uri}
        job |= {"epochs": 3, "checkpoint_every": 4, "checkpoint_dir": tmp_path / "kept", "tracking_timeout": 3}

        def steps():
            found = runs(server.client, on_server["experiment"])
            return [step for run in found for step, _ in points(server.client, run.info.run_id, "batch_loss")]

        # It hangs after step 7, with its last checkpoint at step 4.
        first = start(cwd=tmp_path, log=tmp_path / "log", env={"TRAP": "step:8:hang"}, output_dir="first", **job)
        try:
            wait_until(lambda: max(steps(), default=0) > 4 and list(tmp_path.glob("kept/*/step-*.json")))
        finally:
            first.kill()
            first.wait()
        shutil.rmtree(tmp_path / "first", ignore_errors=True)

        proxy.faults[""] = "hang"
        second = wellcar(cwd=tmp_path, output_dir="second", **job)
        assert "MLflow has not confirmed" in second.stderr
        proxy.faults.clear()
        wellcar("sync", "second", cwd=tmp_path)

    (run,) = runs(server.client, on_server["experiment"])
    assert steps() == list(range(1, 19))
    assert [step for step, _ in points(server.client, run.info.run_id, "val_loss")] == [6, 12, 18]
    assert (run.info.status, run.data.params["epochs"]) == ("FINISHED", "3")
    assert "model_class" in run.data.params
    assert {"lr", "step", "secs_time_per_epoch", "samples_per_sec", "test_loss"} <= set(run.data.metrics)
    files = {item.path for item in server.client.list_artifacts(run.info.run_id)}
    assert files == {"metrics.json", "model", "model_summary.txt", "report.html"}
    assert "1 restart" in (tmp_path / "second/report.html").read_text()


def test_the_library_trainer_logs_to_the_active_mlflow_run_and_leaves_it_open(server, tmp_path):
    program = """
import sys, mlflow, torch, wellcar

class Extra(wellcar.Callback):
    def on_epoch(self, run, metrics):
        wellcar.log({"weight": run.model.weight})
        assert wellcar.tracked_run(wait=240)["run_id"] == active.info.run_id

mlflow.set_tracking_uri(sys.argv[1])
network = torch.nn.Linear(2, 1)
batches = torch.utils.data.DataLoader([(torch.ones(2), torch.ones(1))] * 3)
with mlflow.start_run() as active:
    trainer = wellcar.Trainer(callbacks=[Extra()], tracking_timeout=240)
    trainer.run(batches, network, torch.optim.SGD(network.parameters(), 0.1), torch.nn.MSELoss(), 2)
    open("seen", "w").write(active.info.run_id + " " + mlflow.get_run(active.info.run_id).info.status)
"""
    subprocess.run([sys.executable, "-c", program, server.uri], cwd=tmp_path, check=True)
    run_id, status = (tmp_path / "seen").read_text().split()
    assert status == "RUNNING"
    for name in ("loss", "weight"):
        assert [step for step, _ in points(server.client, run_id, name)] == [3, 6]


def test_a_library_trainer_without_an_output_folder_keeps_what_was_not_delivered(server, on_server, tmp_path):
    program = """
import sys, torch, wellcar

network = torch.nn.Linear(2, 1)
batches = torch.utils.data.DataLoader([(torch.ones(2), torch.ones(1))] * 3)
trainer = wellcar.Trainer(mlflow_uri=sys.argv[1], experiment=sys.argv[2], tracking_timeout=1)
trainer.run(batches, network, torch.optim.SGD(network.parameters(), 0.1), torch.nn.MSELoss(), 2, model_dir="model")
"""
    with Proxy(server, listening=False) as proxy:
        command, environ = [sys.executable, "-c", program, proxy.uri, on_server["experiment"]], {"TMPDIR": tmp_path}
        result = subprocess.run(command, cwd=tmp_path, env={**os.environ, **environ}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        proxy.listen()
        wellcar("sync", re.search(r"wellcar sync (\S+)", result.stderr)[1], cwd=tmp_path)
    (run,) = runs(server.client, on_server["experiment"])
    assert [step for step, _ in points(server.client, run.info.run_id, "loss")] == [3, 6]
    assert "model" in {item.path for item in server.client.list_artifacts(run.info.run_id)}
