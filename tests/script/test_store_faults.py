"""A script that wellcar resumes, with a checkpoint store that fails."""

import re

import pytest

from support.faulty_s3 import FaultyS3
from support.resuming import attempt, script_command

# Its weights start otherwise each time, so only a checkpoint gives the same ones twice.
KILLED_ONCE = """
import os, pathlib, signal, time, torch, wellcar

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
run = wellcar.resumable(model=model, optimizer=optimizer)
for epoch in run.epochs(1):
    for batch in run.batches(range(12)):
        model(torch.ones(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        print("weight", run.step, model.weight.item(), flush=True)
        if run.step == 8 and not pathlib.Path("killed").exists():
            pathlib.Path("killed").touch()
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def s3(monkeypatch):
    with FaultyS3() as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.env["AWS_ENDPOINT_URL"])
        yield s3


def test_a_stop_whose_checkpoint_is_refused_fails(s3, tmp_path):
    s3.fail("refuses writes", after_checkpoints=1)
    settings = {"checkpoint_dir": s3.url, "checkpoint_every": 2}
    log = attempt(tmp_path, script_command("own_loop"), "step:7:SIGTERM", expect=1, **settings)
    assert (tmp_path / "out" / "failure").read_text().startswith("The job was stopped, but its checkpoint of step 7 ")
    assert "is saved" not in log


def test_a_restart_goes_on_from_a_local_checkpoint_when_the_store_is_dead(s3, tmp_path):
    s3.fail("refuses all", after_checkpoints=1)
    (tmp_path / "killed_once.py").write_text(KILLED_ONCE)
    log = attempt(tmp_path, ["python", "killed_once.py"], checkpoint_dir=s3.url, checkpoint_every=3)
    assert "Resuming the loop from step 6." in log
    first, second = re.findall(r"weight 8 (\S+)", log)
    assert first == second
    assert s3.stored_steps() == [3]
