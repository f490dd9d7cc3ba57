"""Every failure leaves its cause in the first line of the failure file."""

import os
import re
import shutil
import signal

import psutil
import pytest

from support.jobs import metric_lines, start, wait_until, wellcar
from support.opt_ml import opt_ml
from support.toy import statuses, toy_job


@pytest.fixture
def job(tmp_path):
    return toy_job(tmp_path) | {"output_dir": "out", "restarts": 0}


def cause(folder):
    """What SageMaker would show."""
    return (folder / "failure").read_text()[:1024].splitlines()[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "tabular", "epoch": 3}, "Unknown setting 'epoch'. Did you mean 'epochs'?"),
        ({"epochs": "many"}, "Setting epochs cannot be 'many'"),
        ({"task": "tabulr"}, "Did you mean 'tabular'?"),
        ({"task": "absent.py:T"}, "absent.py does not exist"),
        ({"task": "relative.py:T"}, "cannot use relative imports"),
        ({"train": "absent.csv"}, "absent.csv does not exist"),
        ({"train": "empty"}, "Channel train is empty"),
        ({"train": "https://example.invalid/a.csv"}, "no file, folder or s3:// prefix"),
        ({"train": "."}, "would read its own output"),
        ({"model_dir": "a-file/model"}, "set model_dir to a folder that is"),
        ({"checkpoint_dir": "a-file/c"}, "give another checkpoint_dir"),
        ({"widht": 3}, "Unknown setting 'widht'. Did you mean 'width'?"),
        ({"monitor": "val_token_acuracy", "monitor_mode": "max"}, "Did you mean 'val_token_accuracy'?"),
    ],
    ids=lambda value: "" if isinstance(value, str) else " ".join(f"{k}={v}" for k, v in value.items()),
)
def test_bad_input_is_exit_2_before_any_training(tmp_path, job, changes, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a-file").touch()
    (tmp_path / "relative.py").write_text("from .network import Net")
    result = wellcar(cwd=tmp_path, expect=2, env={"TRAP": "step:1:raise"}, **job | changes)
    assert message in cause(tmp_path / "out")
    assert result.stderr.count(message) == 1
    assert "Traceback" not in result.stderr


def test_a_job_with_no_data_fails_where_sagemaker_looks(tmp_path):
    wellcar("train", cwd=tmp_path, expect=2, env=opt_ml(tmp_path, channels={"traning": {}}))
    assert "no training data" in cause(tmp_path / "output")
    assert "traning" in cause(tmp_path / "output")


def test_the_exit_code_stands_when_the_failure_file_cannot_be_written(tmp_path):
    environ = opt_ml(tmp_path, {"epoch": "3"})
    (tmp_path / "output" / "failure").mkdir()
    assert "could not be written" in wellcar("train", cwd=tmp_path, expect=2, env=environ).stderr


def test_a_deep_exception_comes_first_and_its_secret_nowhere(tmp_path, job):
    secret = "hf_not-for-your-eyes"
    environ = {"TRAP": "step:9:raise", "TRAP_TEXT": secret}
    result = wellcar(cwd=tmp_path, expect=1, env=environ, hub_token=secret, checkpoint_every=2, **job)
    assert cause(tmp_path / "out").startswith("ValueError: the bottom fell out [hidden] (in deep, ")
    assert statuses(tmp_path / "out") == ["failed"]
    again = wellcar(cwd=tmp_path, hub_token=secret, **job | {"trackers": "mlflow"})
    assert not (tmp_path / "out" / "failure").exists()
    assert (tmp_path / "out" / "mlflow.db").exists()
    assert secret not in result.stdout + result.stderr + again.stdout + again.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("action", "parts"),
    [
        ("segfault", ["crashed at step 2 (training)", "Segmentation fault", "tagger.py"]),
        ("oom", ["out of memory", "at step 2"]),
        ("exit", ["exited with code 0", "before its work was done"]),
    ],
)
def test_a_death_leaves_its_cause(tmp_path, job, action, parts):
    wellcar(cwd=tmp_path, expect=1, env={"TRAP": f"step:3:{action}"}, **job)
    assert all(part in cause(tmp_path / "out") for part in parts), cause(tmp_path / "out")
    assert statuses(tmp_path / "out") == ["failed"]


def test_an_exception_in_a_data_worker_is_not_buried(tmp_path, job):
    wellcar(cwd=tmp_path, expect=1, env={"TRAP": "load:20:raise"}, workers=1, **job)
    assert cause(tmp_path / "out").startswith("ValueError: the bottom fell out")


def test_a_nan_loss_names_its_step_and_leaves_the_best_model_so_far(tmp_path, job):
    result = wellcar(cwd=tmp_path, expect=1, nan_at=8, checkpoint_every=3, **job)
    assert cause(tmp_path / "out").startswith("The loss became NaN at step 8.")
    assert len(metric_lines(result.stdout)["loss"]) == 1
    assert max(path.name for path in tmp_path.glob("out/checkpoints/*/step-*")).startswith("step-000000006")
    assert '"complete": false' in (tmp_path / "out" / "model" / "model.json").read_text()


def test_a_hang_fails_with_its_stack_but_a_slow_phase_does_not(tmp_path, job):
    slow = {"TRAP": "prepare:1:busy", "TRAP_SECONDS": "7"}
    wellcar(cwd=tmp_path, env=slow, stall_timeout=4, epochs=1, **job)
    result = wellcar(cwd=tmp_path, expect=1, env={"TRAP": "step:3:hang"}, stall_timeout=4, **job)
    assert cause(tmp_path / "out").startswith("No progress for 4 s. The training process is at step 8 (training).")
    assert 'tagger.py", line' in result.stderr


def test_a_stop_that_overruns_fails_with_its_stack(tmp_path, job):
    result = wellcar(cwd=tmp_path, expect=1, env={"TRAP": "step:3:SIGTERM+hang"}, **job | {"stop_timeout": 2})
    assert "did not stop within stop_timeout" in cause(tmp_path / "out")
    assert " in trap" in result.stderr


def test_a_running_job_keeps_its_folder_and_its_children_die_with_it(tmp_path, job):
    log = tmp_path / "log"
    process = start(cwd=tmp_path, log=log, env={"TRAP": "step:3:hang", "TMPDIR": str(tmp_path)}, workers=1, **job)
    try:
        wait_until(lambda: "trapped" in log.read_text())
        assert "Another job is running" in wellcar(cwd=tmp_path, expect=2, lr=0.5, **job).stderr
        assert not (tmp_path / "out" / "failure").exists()
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 2
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.wait()

    def alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, children)))


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("mount") or os.system(f"mount -t tmpfs -o size=1m tmpfs '{disk}' 2>/dev/null"):
        pytest.skip("only root can mount a small disk")
    yield disk
    os.system(f"umount '{disk}'")


def test_a_full_checkpoint_disk_is_named_and_earlier_checkpoints_stay_whole(tmp_path, job, small_disk):
    job |= {"width": 96, "checkpoint_every": 2, "keep_checkpoints": 99, "checkpoint_dir": small_disk}
    log = wellcar(cwd=tmp_path, **job).stderr
    assert re.search(f"checkpoint of step .* is not stored. Cannot write {small_disk}.*No space left", log)
    shutil.copytree(small_disk, tmp_path / "larger")
    result = wellcar(cwd=tmp_path, **job | {"checkpoint_dir": tmp_path / "larger"})
    assert "Resumed from the checkpoint" in result.stderr
    assert "damaged" not in result.stderr
