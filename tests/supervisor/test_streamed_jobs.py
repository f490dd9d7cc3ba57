"""Streamed channels through the real entrypoint: from moto's S3, and spread over hosts."""

import random
import shutil
import signal
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.jobs import ROOT, assert_same_weights, free_port, metric_lines, start, wait_until, wellcar
from support.opt_ml import opt_ml
from support.shards import write_shard
from support.stream_task import learnt_by_epoch
from support.streamed import disk_used, serve_s3, staged

TASK = f"{ROOT}/tests/support/stream_task.py:Streamed"
RECIPE = {"task": TASK, "stream": "train,validation", "batch_size": 50, "buffer": 120}
COUNTS = [40, 90, 13, 70, 55, 60, 81, 30, 66, 45, 77, 52, 38, 64, 59, 71]
EACH_ONCE = list(range(sum(COUNTS)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, chance, first = tmp_path_factory.mktemp("data"), random.Random(0), 0
    for number, count in enumerate(COUNTS):
        records = [{"id": one, "noise": chance.randbytes(1000).hex()} for one in range(first, first + count)]
        write_shard(folder / "train" / f"{number:02}.{'parquet' if number % 2 else 'jsonl'}", records, 25)
        first += count
    write_shard(folder / "validation" / "all.tar", [{"id": one} for one in range(7)])
    return folder


@pytest.fixture
def s3(monkeypatch):
    yield from serve_s3(monkeypatch)


@pytest.fixture
def job(s3, data):
    for file in data.glob("*/*"):
        s3.put(file.relative_to(data), file.read_bytes())
    cache = sum(file.stat().st_size for file in data.glob("train/*")) // 10
    channels = {name: f"{s3.data_url}/{name}" for name in ("train", "validation")}
    return RECIPE | channels | {"stream_cache": cache, "trackers": "none", "epochs": 2, "output_dir": "out"}


def watched(folder, env=None, **job):
    """Run a job to its end, and look at its cache all the while."""
    folder.mkdir(exist_ok=True)
    # Workers put a socket there, and pytest's own folders have paths that are too long for one.
    with tempfile.TemporaryDirectory() as temporary:
        environ = {"TMPDIR": temporary, "NOTES": str(folder), **(env or {})}
        process, most = start(cwd=folder, log=folder / "log", env=environ, **job), 0
        while process.poll() is None:
            most = max([most, *map(disk_used, Path(temporary).glob("wellcar-*/stream-cache"))])
            time.sleep(0.02)
    log = (folder / "log").read_text()
    assert process.returncode == 0, log
    assert job["stream_cache"] / 2 < most <= job["stream_cache"]
    return SimpleNamespace(log=log, model=folder / "out" / "model", learnt=learnt_by_epoch(folder))


def test_a_stream_ten_times_its_cache_ends_the_same_after_a_kill_and_with_workers(job, tmp_path):
    job |= {"processes": 3, "checkpoint_every": 4}
    whole = watched(tmp_path / "whole", workers=0, **job)
    killed = watched(tmp_path / "killed", {"KILL_AT": "11"}, workers=1, **job)
    assert "Resumed" in killed.log
    assert whole.learnt == killed.learnt == [EACH_ONCE] * 2
    assert metric_lines(whole.log)["val_count"] == metric_lines(whole.log)["val_distinct"] == [7, 7]
    assert_same_weights(killed.model, whole.model)


def test_a_job_goes_from_a_folder_to_s3_and_from_one_rank_to_two_with_each_sample_once(job, data, tmp_path):
    local = {"train": data / "train", "validation": data / "validation", "max_steps": 25, "workers": 2}
    wellcar(cwd=tmp_path, env={"NOTES": str(tmp_path)}, **job | local | {"epochs": 3})
    moved = watched(tmp_path, **job | {"processes": 2, "epochs": 3})
    assert "Resumed from the checkpoint at step 25" in moved.log
    assert moved.learnt == [EACH_ONCE] * 3


def test_a_stop_does_not_wait_for_a_silent_store(job, s3, tmp_path):
    job |= {"epochs": 1000, "stream_cache": 0, "stop_timeout": 60, "processes": 2}
    process = start(cwd=tmp_path, log=tmp_path / "log", env={"NOTES": str(tmp_path)}, **job)
    try:
        wait_until((tmp_path / "rank-0").exists)
        s3.fail("silent")
        wait_until(lambda: s3.is_waited_for)
        wait_until(lambda: time.time() - (tmp_path / "rank-0").stat().st_mtime > 1)
    finally:
        process.send_signal(signal.SIGTERM)
    assert process.wait() == 143, (tmp_path / "log").read_text()
    s3.fail(None)
    epochs = len(learnt_by_epoch(tmp_path)) + 1
    assert "Resumed" in wellcar(cwd=tmp_path, env={"NOTES": str(tmp_path)}, **job | {"epochs": epochs}).stderr
    assert learnt_by_epoch(tmp_path) == [EACH_ONCE] * epochs


def test_check_reads_a_stream_and_a_task_that_may_have_the_name_is_told_of_the_prefix(job, s3, tmp_path):
    assert f"train {s3.data_url}/train" in wellcar("check", cwd=tmp_path, **job).stdout
    doubtful = (ROOT / "tests/support/stream_task.py").read_text() + "\nOPTIONS = dict(stream=True)\n"
    (tmp_path / "doubtful.py").write_text(doubtful)
    refused = wellcar("check", cwd=tmp_path, expect=2, **job | {"task": "doubtful.py:Streamed"})
    assert "Give --wellcar_stream for the whole job" in refused.stderr


def test_hosts_with_uneven_shards_or_none_copy_nothing_and_train_on_each_sample_once(data, tmp_path):
    files = sorted(data.glob("*/*"))
    given = {"algo-1": [], "algo-2": files[1:6], "algo-3": [files[0], *files[6:]]}
    channels = {name: {"S3DistributionType": "ShardedByS3Key"} for name in ("train", "validation")}
    job = RECIPE | {"trackers": "none", "epochs": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    processes = []
    for host, own in given.items():
        environ = opt_ml(tmp_path / host, channels=channels, hosts=given, current=host)
        folder = tmp_path / host / "input" / "data"
        for file in own:
            (folder / file.relative_to(data)).write_bytes(file.read_bytes())
        if not own:
            (folder / "train").rmdir()
        environ |= {"TMPDIR": str(tmp_path / host), "NOTES": str(tmp_path)}
        processes.append(start(cwd=tmp_path, log=tmp_path / f"{host}.log", env=environ, **job))
    codes, log = [process.wait() for process in processes], (tmp_path / "algo-1.log").read_text()
    assert codes == [0, 0, 0], log
    assert "The hosts have 0, 5, 11 files" in log
    assert "Pooling" not in log
    assert learnt_by_epoch(tmp_path) == [EACH_ONCE] * 2
    assert metric_lines(log)["val_count"] == metric_lines(log)["val_distinct"] == [7, 7]
    together = staged(tmp_path, train=data / "train", validation=data / "validation", **RECIPE)
    assert (tmp_path / "algo-1" / "checkpoints" / together.identity.fingerprint).is_dir()


def test_a_copy_that_cannot_fit_names_stream(tmp_path):
    job = {"task": TASK, "trackers": "none", "master_addr": "127.0.0.1", "master_port": free_port()}
    hosts, processes = ("algo-1", "algo-2"), []
    for host in hosts:
        environ = opt_ml(tmp_path / host, {}, {"train": {"S3DistributionType": "ShardedByS3Key"}}, hosts, host)
        with (tmp_path / host / "input" / "data" / "train" / f"{host}.jsonl").open("wb") as sparse:
            sparse.truncate(2 * shutil.disk_usage(tmp_path).free)
        processes.append(start(cwd=tmp_path, log=tmp_path / "log", env=environ | {"TMPDIR": str(tmp_path)}, **job))
    assert [process.wait() for process in processes] == [1, 1]
    failure = (tmp_path / "algo-1" / "output" / "failure").read_text()
    assert "too full for the other hosts' files of channel train" in failure
    assert "With `stream`" in failure
