import fcntl
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest

import wellcar
from support.jobs import ROOT, wait_until
from support.journals import Attempt
from wellcar.cli import main

TRACKERS = """
import json
import wellcar

class Lines(wellcar.Tracker):
    batch_size = 7

    def log_metrics(self, points):
        if (self.run.output / "broken").exists() and points[0].step > 10:
            raise ValueError("a mistake")
        with open(self.run.output / "lines", "a") as file:
            print(json.dumps([point.step for point in points if point.name == "batch_loss"]), file=file)

class Files(wellcar.Tracker):
    def open(self):
        if (self.run.output / "broken").exists():
            raise ValueError("down")
        return {"run_id": self.run.id}

    def log_artifact(self, path, role):
        (self.run.output / "got").write_text((path / "model.pth").read_text())

class Crashes(wellcar.Tracker):
    def open(self):
        import os
        os.write(1, b"key " + os.environ["SINK_API_KEY"][:9].encode())
        os.write(2, os.environ["SINK_API_KEY"][9:].encode() + b" \\xff\\n")
        print(self.run.settings.tags, self.run.settings.mlflow_uri)
        os._exit(7)

class Plain:
    pass
"""


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(TRACKERS)
    monkeypatch.chdir(tmp_path)


def batches(output):
    return [json.loads(line) for line in (output / "lines").read_text().splitlines()]


@pytest.mark.parametrize("path", ["mine.py:Lines", "mine:Lines"])
def test_it_gets_each_point_once_across_a_failure_a_restart_and_a_sync(path, tmp_path, capsys):
    output = tmp_path / "out"
    first = Attempt(output, trackers=path)
    (output / "broken").touch()
    first.steps(1, 30)
    assert not first.end("killed")
    assert "ValueError: a mistake" in capsys.readouterr().err
    second = Attempt(output, after=first, trackers=path)
    second.steps(21, 40)
    assert not second.end()
    (output / "broken").unlink()
    assert main(["sync", "out"]) == main(["sync", "out"]) == 0
    assert [step for batch in batches(output) for step in batch] == list(range(1, 41))
    assert max(map(len, batches(output))) == 7


def test_another_job_in_the_same_folder_starts_from_its_own_beginning(tmp_path):
    for _ in range(2):
        job = Attempt(tmp_path, trackers="mine.py:Lines")
        job.steps(1, 3)
        assert job.end()
    assert [step for batch in batches(tmp_path) for step in batch] == [1, 2, 3] * 2


def test_a_class_that_is_no_tracker_is_named(tmp_path, capsys):
    assert not Attempt(tmp_path, trackers="mine.py:Plain").end()
    assert "no subclass of wellcar.Tracker called Plain" in capsys.readouterr().err


def test_sync_says_what_is_wrong_with_its_folder(tmp_path, capsys):
    assert main(["sync", "nowhere"]) == 2
    assert "holds no run" in capsys.readouterr().err
    Attempt(tmp_path, trackers="none").end()
    assert main(["sync", "."]) == 2
    assert "--trackers" in capsys.readouterr().err
    assert main(["sync", ".", "--trackers", "mine.py:Lines"]) == 0


def test_memory_does_not_grow_with_the_number_of_points():
    command = [sys.executable, ROOT / "benchmarks/million_points.py", "--points", "150000", "--tracker", "count"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_courier_that_dies_is_replaced_while_the_job_runs(tmp_path):
    job = Attempt(tmp_path, trackers="mine.py:Lines")
    job.steps(1, 5)
    wait_until(lambda: job.receipt("Lines").sent >= 5)
    courier = max(psutil.Process().children(), key=psutil.Process.create_time)
    assert courier.cmdline()[-1] == "Lines"
    courier.kill()
    job.steps(6, 9)
    wait_until(lambda: "9]" in (tmp_path / "lines").read_text())
    assert job.end()
    assert [step for batch in batches(tmp_path) for step in batch] == list(range(1, 10))


def test_sync_uploads_no_other_jobs_model_and_waits_for_the_right_one(tmp_path, capsys):
    (tmp_path / "broken").touch()
    job = Attempt(tmp_path, trackers="mine.py:Files")
    job.model("ours")
    assert not job.end()
    assert main(["sync", "."]) == 1
    assert "Run the same command again" in capsys.readouterr().err
    (tmp_path / "broken").unlink()
    shutil.copytree("model", "kept")
    (tmp_path / "model/model.pth").write_text("else")
    assert main(["sync", "."]) == 1
    assert "no longer holds this run's model" in capsys.readouterr().err
    shutil.rmtree("model")
    assert main(["sync", "."]) == 1
    assert not (tmp_path / "got").exists()
    shutil.move("kept", "model")
    (tmp_path / "model/README").write_text("Added later.")
    assert main(["sync", "."]) == 0
    assert (tmp_path / "got").read_text() == "ours"


def test_a_job_is_never_told_the_run_of_the_one_before_it(tmp_path):
    first = Attempt(tmp_path, trackers="mine.py:Files")
    assert first.end()
    assert wellcar.tracked_run("Files", output_dir=tmp_path) == {"run_id": first.run}
    second = Attempt(tmp_path, trackers="none")
    assert wellcar.tracked_run("Files", output_dir=tmp_path) is None
    second.end()


def test_sync_leaves_a_running_job_alone_even_if_it_has_no_tracker(tmp_path, capsys):
    job = Attempt(tmp_path, trackers="none")
    folder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    assert main(["sync", ".", "--trackers", "mine.py:Lines"]) == 2
    assert "still running" in capsys.readouterr().err
    os.close(folder)
    job.end()


def test_a_trackers_file_may_have_the_name_of_a_module_that_is_loaded(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/json.py").write_text(TRACKERS)
    assert Attempt(tmp_path, trackers="own/json.py:Files").end()


def test_a_courier_that_dies_leaves_a_log_without_secrets_and_the_job_names_it(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("SINK_API_KEY", "environment-hunter2")
    secrets = {"tags": {"password": "setting-hunter2"}, "mlflow_uri": "http://ann:hunter2@127.0.0.1:0"}
    job, log = Attempt(tmp_path, trackers="mine.py:Crashes", **secrets), tmp_path / "tracking/Crashes.log"
    wait_until(lambda: log.exists() and log.read_text().count("key ") > 1)
    assert not job.end()
    said, written = capfd.readouterr().err, log.read_text()
    assert f"its courier died, and is started again. See {log}." in said
    assert f"its courier died. See {log}." in said
    assert "died with exit code 7" in written
    for text in (said, written):
        assert "key [hidden]" in text
        assert "hunter2" not in text


def test_a_built_in_couriers_traceback_and_debug_lines_go_to_its_log_alone(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("WELLCAR_LOG_LEVEL", "debug")
    (tmp_path / "tensorboard").write_text("A file where the folder should be.")
    job, log = Attempt(tmp_path, trackers="tensorboard"), tmp_path / "tracking/tensorboard.log"
    wait_until(lambda: log.exists() and log.read_text().count("tensorboard failed") > 1)
    job.kill()
    assert log.read_text().count("in open\n") == 1
    said = capfd.readouterr().err
    assert "Started the courier for tensorboard" in said
    assert "tensorboard failed" not in said
