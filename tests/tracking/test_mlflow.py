import contextlib
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mlflow import MlflowClient

import wellcar
from support.jobs import wait_until
from support.journals import Attempt, each_once
from support.mlflow_server import Proxy, points, runs
from wellcar.base.errors import UserError
from wellcar.cli import main
from wellcar.tracking.tracker import legal
from wellcar.tracking.trackers import mlflow_store
from wellcar.tracking.trackers.mlflow_runs import nest_by_name, register_model

ODD_NAMES = ["timing(s)/gen", "timing_s_/gen", "AR@100", "AR_100", "F1+r", "F1*r", "損失", "../up", "a//b", "x" * 300]


@pytest.fixture(scope="module")
def full(server, tmp_path_factory):
    """One run with a bit of everything, on a server that lacks the logged-models API."""
    with Proxy(server) as proxy:
        proxy.faults["logged-models"] = 404
        settings = {"mlflow_uri": proxy.uri.replace("//", "//ann:hunter2pass@"), "experiment": "full"}
        job = Attempt(
            tmp_path_factory.mktemp("full"), run_name="it's", tags="team=vision", register_model="full", **settings
        )
        job.append("params", values={"net": {"width": 8}, "long": "y" * 9000, **{f"p{n}": n for n in range(208)}})
        job.append("tags", values={"device": "cpu"})
        job.steps(1, 699, ("batch_loss", *ODD_NAMES))
        job.file("model_summary.txt", "layers")
        job.model()
        job.append("metrics", step=699, scope="final", values={"test_loss": 0.25})
        assert job.end()
    (run,) = runs(server.client, "full")
    return job, run, proxy


def test_every_point_arrives_once_under_a_name_of_its_own(server, full):
    _, run, _ = full
    assert len({legal(name) for name in ODD_NAMES} & set(run.data.metrics)) == len(ODD_NAMES)
    for name in ("batch_loss", "損失", legal("AR@100")):
        assert points(server.client, run.info.run_id, name) == each_once(1, 699)
    assert run.data.metrics["test_loss"] == 0.25
    assert run.data.metrics["system/memory_mb"] > 0
    assert "system/cpu_percent" in run.data.metrics


def test_params_tags_files_and_status_arrive(server, full):
    _, run, _ = full
    assert (len(run.data.params), run.data.params["net.width"]) == (210, "8")
    assert (run.data.tags["team"], run.data.tags["device"]) == ("vision", "cpu")
    assert (run.info.run_name, run.info.status) == ("it's", "FINISHED")
    assert {item.path for item in server.client.list_artifacts(run.info.run_id)} == {"model", "model_summary.txt"}


def test_the_model_is_registered_without_the_logged_models_api(server, full):
    job, run, _ = full
    (version,) = server.client.search_model_versions("name = 'full'")
    found = wellcar.tracked_run(output_dir=job.output)
    assert (found["run_id"], found["artifact_uri"]) == (run.info.run_id, run.info.artifact_uri)
    assert (version.run_id, version.source) == (run.info.run_id, f"{run.info.artifact_uri}/model")


def test_a_password_in_the_uri_reaches_the_server_and_no_file(full):
    job, _, proxy = full
    assert all(headers["Authorization"].startswith("Basic") for _, _, headers in proxy.requests)
    assert not [path for path in job.output.rglob("*") if path.is_file() and b"hunter2pass" in path.read_bytes()]


def test_a_clean_machine_continues_the_run_with_every_step_once(server, on_server, tmp_path):
    settings = {**on_server, "mlflow_prefix": "fold1/"}
    first = Attempt(tmp_path / "first", **settings)
    first.append("params", values={"epochs": 3})
    first.steps(1, 40)
    history = first.checkpoint()
    first.steps(41, 70)
    wait_until(lambda: first.receipt().sent >= 70)
    first.kill()
    second = Attempt(tmp_path / "second", after=first, history=history, **settings)
    second.append("params", values={"epochs": 5})
    second.steps(41, 100)
    assert second.end("failed", "Loss is NaN at step 101.")
    (run,) = runs(server.client, on_server["experiment"])
    assert points(server.client, run.info.run_id, "fold1/batch_loss") == each_once(1, 100)
    assert (run.data.params["epochs"], run.data.tags["changed.epochs"]) == ("3", "5")
    assert (run.info.status, run.data.tags["wellcar.message"]) == ("FAILED", "Loss is NaN at step 101.")


def test_an_attached_run_keeps_its_points_and_gains_ours(server, tmp_path):
    client = server.client
    parent, run = (client.create_run("0").info.run_id for _ in range(2))
    client.log_metric(run, "batch_loss", 9.0, timestamp=1, step=500)
    job = Attempt(tmp_path, mlflow_uri=server.uri, mlflow_run_id=run, parent_run=parent)
    job.kill()
    job.steps(1, 10)
    assert main(["sync", str(tmp_path)]) == 0
    assert points(client, run, "batch_loss") == [*each_once(1, 10), (500, 9.0)]
    found = client.get_run(run)
    assert (found.info.status, found.data.tags["mlflow.parentRunId"]) == ("KILLED", parent)


def test_jobs_that_start_together_share_one_parent(server, on_server, tmp_path):
    name = 'it\'s a "sweep"'
    jobs = [Attempt(tmp_path / str(n), parent_run=name, run_name=name, **on_server) for n in range(2)]
    assert all(job.end() for job in jobs)
    found = runs(server.client, on_server["experiment"])
    (parent,) = [run.info.run_id for run in found if "mlflow.parentRunId" not in run.data.tags]
    assert [run.data.tags.get("mlflow.parentRunId") for run in found].count(parent) == 2


def test_parents_that_were_all_created_at_once_become_one(server):
    client, together = server.client, threading.Barrier(4)
    experiment = client.create_experiment("race")
    children = [client.create_run(experiment).info.run_id for _ in range(4)]

    class Racing(MlflowClient):
        def create_run(self, *args, **kwargs):
            together.wait(240)
            return super().create_run(*args, **kwargs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda child: nest_by_name(Racing(server.uri), experiment, "sweep", child), children))
    (parent,) = [run.info.run_id for run in runs(client, "race") if run.info.run_name == "sweep"]
    assert {client.get_run(child).data.tags["mlflow.parentRunId"] for child in children} == {parent}


@pytest.mark.parametrize(("status", "versions"), [("finished", 1), ("killed", 0)])
def test_a_scripts_model_is_registered_only_if_it_finished(server, on_server, tmp_path, status, versions):
    job = Attempt(tmp_path, **on_server, register_model=status)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.json").write_text('["the script", "has its own format"]')
    job.journal.artifact(tmp_path / "model", "model")
    assert job.end(status)
    assert len(server.client.search_model_versions(f"name = '{status}'")) == versions


def test_a_run_that_goes_on_leaves_its_registered_version_alone(server, tmp_path):
    client, versions = server.client, []
    run = client.create_run("0").info.run_id
    for weights in ("early", "early", "late"):
        (tmp_path / "model.pth").write_text(weights)
        versions.append(register_model(client, run, tmp_path, "growing"))
    assert versions == ["1", "1", "2"]
    sources = [client.get_model_version("growing", number).source.partition(":")[2] for number in "12"]
    stored = [Path(f"{server.folder}/mlartifacts{source}/model.pth").read_text() for source in sources]
    assert stored == ["early", "late"]


def test_sync_mends_the_embedded_store_after_a_move_and_rebuilds_a_lost_one(tmp_path, capsys):
    job = Attempt(tmp_path / "in container 100%?", register_model="local")
    job.steps(1, 20)
    job.model()
    assert job.end()
    assert "mlflow ui --backend-store-uri" in capsys.readouterr().err
    assert {path.name for path in job.output.iterdir()} == {
        *("journal.jsonl", "mlartifacts", "mlflow.db", "model", "tracking")
    }
    moved = Path(shutil.move(job.output, tmp_path / "moved"))

    def check():
        assert main(["sync", str(moved)]) == 0
        with sqlite3.connect(moved / "mlflow.db") as store:
            assert store.execute("SELECT count(*) FROM metrics WHERE key = 'batch_loss'").fetchone() == (20,)
            ((place,),) = store.execute("SELECT artifact_uri FROM runs WHERE status = 'FINISHED'").fetchall()
            assert store.execute("SELECT source FROM model_versions").fetchall() == [(f"{place}/model",)]
        assert place.startswith(moved.as_uri())
        assert Path(place.removeprefix("file://"), "model/model.pth").read_text() == "weights"

    check()
    (moved / "mlflow.db").unlink()
    check()


def test_a_sagemaker_arn_is_reached_with_signed_requests(server, on_server, tmp_path, monkeypatch):
    arn = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/team"
    with Proxy(server) as proxy:
        monkeypatch.setenv("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", proxy.uri)
        job = Attempt(tmp_path, **{**on_server, "mlflow_uri": arn})
        job.steps(1, 3)
        assert job.end()
    (run,) = runs(server.client, on_server["experiment"])
    assert points(server.client, run.info.run_id, "batch_loss") == each_once(1, 3)
    assert all(headers["Authorization"].startswith("AWS4-HMAC-SHA256") for _, _, headers in proxy.requests)


def test_tables_that_mlflow_has_changed_are_a_warning_but_a_damaged_store_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mlflow_store, "connect", lambda uri: uri)
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store:
        store.execute("CREATE TABLE experiments (renamed)")
    warnings = []
    assert mlflow_store.connect_embedded(tmp_path, warnings.append) == "sqlite:///mlflow.db"
    assert "no such column: artifact_location" in warnings[0]
    Path("mlflow.db").write_text("Not a database." * 100)
    with pytest.raises(UserError, match="Move it away"):
        mlflow_store.connect_embedded(tmp_path)
