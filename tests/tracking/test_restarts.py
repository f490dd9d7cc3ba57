"""A restart inside the job: the relay and its couriers live on. AzureML's two clients are in test_azureml.py."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.jobs import wait_until
from support.journals import Attempt, each_once
from support.mlflow_server import points, runs
from wellcar.tracking.trackers.wandb import records, rows

TRACKERS = ["mlflow", "wandb", "tensorboard"]


def test_each_tracker_stays_in_its_run_with_every_point_once(server, on_server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    job = Attempt(tmp_path / "out", trackers=TRACKERS, **on_server)
    job.steps(1, 70)
    wait_until(lambda: all(job.receipt(name).details for name in TRACKERS) and job.receipt().sent >= 70)
    # The second restart comes before the steps that the first one replays have caught up.
    for first, last in ((41, 50), (41, 200)):
        job.restart()
        job.steps(first, last)
    (run,) = runs(server.client, on_server["experiment"])
    wait_until(lambda: len(points(server.client, run.info.run_id, "batch_loss")) >= 200)
    assert server.client.get_run(run.info.run_id).info.status == "RUNNING"
    assert not any(job.receipt(name).status_sent for name in TRACKERS)
    assert job.end()

    assert [item.info.status for item in runs(server.client, on_server["experiment"])] == ["FINISHED"]
    assert points(server.client, run.info.run_id, "batch_loss") == each_once(1, 200)
    (file,) = job.output.glob("wandb/offline-run-*/*.wandb")
    assert [record.exit.exit_code for record in records(file) if record.HasField("exit")] == [0]
    logged = rows(job.output, job.receipt("wandb").details["run_id"])
    assert [(row["global_step"], row["batch_loss"]) for row in logged if "batch_loss" in row] == each_once(1, 200)
    (folder,) = (job.output / "tensorboard").iterdir()
    assert [point.step for point in EventAccumulator(str(folder)).Reload().Scalars("batch_loss")] == list(range(1, 201))
