"""Real jobs whose checkpoint store fails. benchmarks/store_faults.py has the same outages at their full length."""

import signal
import time

import pytest

from support.faulty_s3 import FaultyS3
from support.jobs import assert_same_weights, read_json, start, wait_until, wellcar
from support.toy import points


@pytest.fixture
def s3():
    with FaultyS3() as s3:
        yield s3


@pytest.fixture
def job(undisturbed, s3, tmp_path):
    """It has 18 steps, and a checkpoint every 4."""
    return undisturbed.job | {"cwd": tmp_path, "output_dir": "out", "checkpoint_dir": s3.url, "env": s3.env}


def test_a_job_rides_out_503s_and_stores_its_last_checkpoint(job, s3, undisturbed, tmp_path):
    s3.fail("503", seconds=3, after_checkpoints=1)
    wellcar(**job)
    assert_same_weights(tmp_path / "out" / "model", undisturbed.output / "model")
    assert s3.stored_steps()[-1] == 18


@pytest.mark.parametrize("fault", ["refuses writes", "silent"])
def test_a_trained_model_is_saved_whatever_the_store_does(job, s3, undisturbed, tmp_path, fault):
    s3.fail(fault, after_checkpoints=1)
    log = wellcar(**job | {"stop_timeout": 3}).stderr
    assert log.count(" is not stored. Cannot write s3://") == 1
    assert "The last checkpoint is not stored" in log
    assert_same_weights(tmp_path / "out" / "model", undisturbed.output / "model")
    assert read_json(tmp_path / "out" / "model" / "model.json")["complete"]
    assert (tmp_path / "out" / "report.html").exists()
    assert s3.stored_steps() == [4]


def test_a_stop_with_a_silent_store_says_so_and_leaves_the_model(job, s3, tmp_path):
    s3.fail("silent", after_checkpoints=1)
    process = start(log=tmp_path / "log", **job | {"epochs": 10**6, "stop_timeout": 6, "processes": 2})
    try:
        wait_until(lambda: (tmp_path / "log").read_text().count("## loss ##") > 3)
        process.send_signal(signal.SIGTERM)
        began = time.monotonic()
        assert process.wait(60) == 1
    finally:
        process.kill()
    assert time.monotonic() - began < 6 + 10  # S3's own time-out is 30 s. The benchmark holds it to the 6.
    failure = (tmp_path / "out" / "failure").read_text()
    assert failure.startswith("The job was stopped, but its checkpoint of step ")
    assert not read_json(tmp_path / "out" / "model" / "model.json")["complete"]


def test_a_restart_goes_on_from_a_local_checkpoint_when_the_store_is_dead(job, s3, undisturbed, tmp_path):
    s3.fail("refuses all", after_checkpoints=1)
    log = wellcar(**job | {"env": s3.env | {"TRAP": "step:14:oom ::"}}).stderr
    assert "Cannot read the checkpoints in s3://" in log
    assert "Resumed from the checkpoint at step 8," in log or "Resumed from the checkpoint at step 12," in log
    assert_same_weights(tmp_path / "out" / "model", undisturbed.output / "model")
    assert points(tmp_path / "out") == points(undisturbed.output)


def test_a_store_that_cannot_be_read_is_not_taken_for_an_empty_one(job, s3):
    s3.fail("refuses all")
    assert "Cannot use s3://" in wellcar(expect=2, **job).stderr


def test_a_stop_does_not_wait_for_a_transfer_that_the_start_has_begun(job, s3, tmp_path):
    s3.fail("only lists")
    process = start(log=tmp_path / "log", **job)
    try:
        wait_until(lambda: s3.is_waited_for)
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 143
    finally:
        process.kill()
