"""A job that was asked to register its model, and could not."""

import re
import shlex
import shutil

import pytest
import torch

import wellcar as api
from support import toy
from support.jobs import read_json, weights, wellcar
from support.journals import Attempt
from support.mlflow_server import Proxy, runs
from wellcar.base.errors import JobError
from wellcar.cli import main


def test_the_job_fails_with_its_model_intact_and_every_fix_gives_the_one_version(server, on_server, tmp_path):
    with Proxy(server) as proxy:
        proxy.faults["model-versions/create"] = 403
        job = toy.toy_job(tmp_path) | on_server | {"trackers": "mlflow", "mlflow_uri": proxy.uri, "epochs": 1}
        job |= {"register_model": "missed", "output_dir": "out", "tracking_timeout": 240}
        result = wellcar(cwd=tmp_path, expect=1, **job)
        failure = (tmp_path / "out/failure").read_text().strip()
        assert f"Error: {failure}" in result.stderr.splitlines()
        assert re.match("The model was not registered as missed: .*403", failure)
        assert weights(tmp_path / "out/model")
        assert read_json(tmp_path / "out/model/model.json")["complete"]
        assert (tmp_path / "out/report.html").exists()
        assert not server.client.search_model_versions("name = 'missed'")

        proxy.faults.clear()
        kept = shutil.copytree(tmp_path / "out", tmp_path / "kept")
        wellcar(cwd=tmp_path, **job)
        assert not (tmp_path / "out/failure").exists()
        shutil.rmtree(tmp_path / "out")
        fix = shlex.split(re.search("`wellcar (.+)`", failure)[1].replace("MODEL", "kept/model"))
        assert wellcar(*fix, cwd=tmp_path).stdout == "models:/missed/1\n"
        assert main(["sync", str(kept)]) == 0
    (run,) = runs(server.client, on_server["experiment"])
    (version,) = server.client.search_model_versions("name = 'missed'")
    assert (version.run_id, run.info.status) == (run.info.run_id, "FINISHED")


def test_without_a_registry_the_library_raises_and_sync_registers_later(server, on_server, tmp_path):
    network = torch.nn.Linear(2, 1)
    batches = torch.utils.data.DataLoader([(torch.ones(2), torch.ones(1))] * 3)
    arguments = (batches, network, torch.optim.SGD(network.parameters(), 0.1), torch.nn.MSELoss(), 2)
    with Proxy(server) as proxy:
        proxy.faults["registered-models|model-versions"] = 404
        settings = {**on_server, "mlflow_uri": proxy.uri, "tracking_timeout": 240, "output_dir": tmp_path / "out"}
        trainer = api.Trainer(register_model="library", **settings)
        with pytest.raises(api.UserError, match="model_dir"):
            trainer.run(*arguments)
        with pytest.raises(JobError, match=r"no model registry.*--name library --mlflow_uri URI`"):
            trainer.run(*arguments, model_dir=tmp_path / "model")
        assert torch.equal(weights(tmp_path / "model")["weight"], network.weight)
        (run,) = runs(server.client, on_server["experiment"])
        assert "model/model.pth" in [item.path for item in server.client.list_artifacts(run.info.run_id, "model")]
        proxy.faults = {"model-versions/create": "lose the reply"}
        assert main(["sync", str(tmp_path / "out")]) == 0
    assert len(server.client.search_model_versions("name = 'library'")) == 1


def test_a_silent_server_and_a_missing_model_are_named(tmp_path, server):
    with Proxy(server) as proxy:
        proxy.faults[""] = "hang"
        job = Attempt(tmp_path, mlflow_uri=proxy.uri, register_model="never")
        job.end(seconds=0)
    assert "saved no model" in job.relay.registration_failure()
    job.model()
    (tmp_path / "model/model.json").unlink()  # As in a script's folder, which `wellcar register` does not take.
    assert re.search("did not finish in time.*`wellcar sync OUTPUT`", job.relay.registration_failure())


def test_trackers_that_cannot_register_are_refused_before_training(tmp_path, capsys):
    with pytest.raises(api.UserError, match="Add mlflow to trackers"):
        Attempt(tmp_path, trackers="tensorboard", register_model="churn")
    job = Attempt(tmp_path, trackers="none", register_model="churn")
    assert job.end()
    assert job.relay.registration_failure() is None
    assert "no model will be registered" in capsys.readouterr().err
