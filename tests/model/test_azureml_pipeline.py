"""The example pipeline: AzureML's client validates it, and its three commands run here as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from sklearn.datasets import load_breast_cancer

from support.jobs import ROOT, read_json

PIPELINE = ROOT / "examples" / "azureml_pipeline" / "pipeline.yaml"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_azuremls_client_accepts_it():
    from azure.ai.ml import load_job

    job = load_job(PIPELINE)
    assert job._validate().passed, job._validate().error_messages
    assert list(job.jobs) == ["train", "evaluate", "register"]


def test_its_commands_train_evaluate_and_register(tmp_path):
    from mlflow import MlflowClient

    pipeline = yaml.safe_load(PIPELINE.read_text())
    known = {f"parent.inputs.{name}": value for name, value in pipeline["inputs"].items()}
    rows = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "churned"}).sample(200, random_state=0)
    for name, part in {"train": rows[:100], "test": rows[100:]}.items():
        known[f"parent.inputs.{name}"] = tmp_path / name
        (tmp_path / name).mkdir()
        part.to_csv(tmp_path / name / "part.csv", index=False)
    uri = f"sqlite:///{tmp_path}/registry.db"
    env = {**os.environ, "MLFLOW_TRACKING_URI": uri, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    for step, job in pipeline["jobs"].items():
        values = {f"inputs.{name}": known[binding[3:-2]] for name, binding in job["inputs"].items()}
        for name in job.get("outputs", ()):
            values[f"outputs.{name}"] = known[f"parent.jobs.{step}.outputs.{name}"] = tmp_path / name
        command = re.sub(r"\$\{\{(.+?)\}\}", lambda match, values=values: str(values[match[1]]), job["command"])
        result = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    score = read_json(tmp_path / "scores" / "metrics.json")["test_roc_auc"]
    assert float(MlflowClient(uri, uri).get_model_version("churn", "1").tags["test_roc_auc"]) == score >= 0.8
