"""These tests take CUDA's branches on pretend GPUs. Those for a real one are in engine/test_gpu.py."""

from types import SimpleNamespace

import pytest

from support import blocks, gpus
from support.jobs import wellcar
from support.real_jobs import write_jobs


@pytest.fixture
def on_gpus(tmp_path):
    """Runs the entrypoint on `count` pretend GPUs, or on the CPU for 0. The default is the task of blocks."""
    (tmp_path / "unread.txt").write_text("The task makes its own samples.")

    def run(count, name="out", expect=0, env=None, cwd=tmp_path, **settings):
        log, output = tmp_path / f"{name}-gpu", tmp_path / name
        job = settings if "train" in settings else {"task": blocks.TASK, "train": tmp_path / "unread.txt", **settings}
        job = job | {"restarts": 0} if expect == 1 else job
        environ = gpus.pretend(count, log, **env or {}) if count else env
        result = wellcar(cwd=cwd, env=environ, expect=expect, output_dir=output, trackers="none", **job)
        failure = (output / "failure").read_text() if expect else ""
        return SimpleNamespace(stdout=result.stdout, stderr=result.stderr, output=output, log=log, failure=failure)

    return run


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """The folder of the real data and the tiny models, and the settings of a job for each task."""
    folder = tmp_path_factory.mktemp("real")
    return SimpleNamespace(folder=folder, **{name: job[0] for name, job in write_jobs(folder).items()})
