import pytest
import yaml

from support.containers import ROLE


@pytest.fixture
def write_job(tmp_path, monkeypatch):
    """Write a job file, with any sections replaced, in another folder than the current one."""
    project = tmp_path / "project"
    (project / "data").mkdir(parents=True)
    (project / "data" / "train.csv").write_text("age,churned\n31,yes\n47,no\n")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def write_job(**sections):
        job = {
            "image": "wellcar:latest",
            "settings": {"target": "churned", "epochs": 20},
            "channels": {"train": "data/train.csv"},
            "sagemaker": {"role": ROLE, "instance_type": "ml.g5.xlarge", "output": "s3://bucket/runs"},
            "azureml": {"compute": "gpu-cluster"},
        }
        (project / "churn.yaml").write_text(yaml.safe_dump({**job, **sections}))
        return project / "churn.yaml"

    return write_job


@pytest.fixture
def job_file(write_job):
    return write_job()
