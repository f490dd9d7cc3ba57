from types import SimpleNamespace

import pytest

from support.jobs import wellcar
from support.toy import toy_job


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The toy job, with shuffling, dropout and augmentation, run once from start to end."""
    folder = tmp_path_factory.mktemp("undisturbed")
    job = toy_job(folder) | {"schedule": "cosine", "warmup": 2, "checkpoint_every": 4}
    result = wellcar(cwd=folder, output_dir="out", **job)
    return SimpleNamespace(job=job, output=folder / "out", stdout=result.stdout, stderr=result.stderr)
