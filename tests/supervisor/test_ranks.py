"""Several processes and hosts, on gloo. A host here is a supervisor with folders of its own."""

import os
import signal

import psutil
import pytest
import torch

from support.jobs import assert_same_weights, free_port, metric_lines, start, wait_until, weights, wellcar
from support.opt_ml import opt_ml
from support.toy import points, toy_job


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """One process, no dropout, and three validation rows. The last batch has one sample, so some ranks get none."""
    folder = tmp_path_factory.mktemp("plain")
    job = toy_job(folder, validation_lines=3) | {"dropout": 0, "optimizer": "sgd", "lr": 0.3, "clip_norm": 1}
    wellcar(cwd=folder, output_dir="out", **job)
    return job | {"output_dir": "out"}, folder / "out"


def assert_close(output, expected, model=None):
    torch.testing.assert_close(weights(model or output / "model"), weights(expected / "model"), rtol=1e-4, atol=1e-5)
    found, wanted = points(output), points(expected)
    assert [point[:2] for point in found] == [point[:2] for point in wanted]
    assert [point[2] for point in found] == pytest.approx([point[2] for point in wanted], rel=1e-4)


def test_two_processes_that_must_split_their_shares_agree_with_one(plain, tmp_path):
    job, expected = plain
    result = wellcar(cwd=tmp_path, processes=2, fits=2, **job)
    assert "in pieces of 2" in result.stderr
    assert len(metric_lines(result.stdout)["loss"]) == 3
    tokens = len(job["validation"].read_text().split())
    assert metric_lines(result.stdout)["val_tokens"] == [tokens] * 3
    assert_close(tmp_path / "out", expected)


def test_a_job_moves_between_sharded_ranks_and_one_process(plain, tmp_path):
    job, expected = plain
    sharded = {"processes": 2, "strategy": "fsdp", "micro_batch_size": 3}
    wellcar(cwd=tmp_path, expect=143, env={"TRAP": "step:3:SIGTERM"}, **job)
    wellcar(cwd=tmp_path, expect=143, env={"TRAP": "step:14:SIGTERM", "TRAP_RANK": "1"}, **job | sharded)
    assert "Resumed" in wellcar(cwd=tmp_path, **job).stderr
    assert_close(tmp_path / "out", expected)


def test_three_processes_resume_bit_for_bit(tmp_path):
    job = toy_job(tmp_path) | {"processes": 3, "checkpoint_every": 4, "width": 300}
    wellcar(cwd=tmp_path, output_dir="undisturbed", **job)
    environ = {"TRAP": "step:11:SIGKILL", "TRAP_RANK": "2", "TMPDIR": str(tmp_path)}
    wellcar(cwd=tmp_path, expect=-signal.SIGKILL, env=environ, output_dir="out", **job)
    assert "Resumed" in wellcar(cwd=tmp_path, output_dir="out", **job).stderr
    assert_same_weights(tmp_path / "out" / "model", tmp_path / "undisturbed" / "model")
    assert points(tmp_path / "out") == points(tmp_path / "undisturbed")


@pytest.fixture
def hosts(tmp_path):
    """Starts two hosts, each with its own variables and settings. Returns the processes."""
    started = []

    def run(job, environs=({}, {}), changes=({}, {})):
        port = free_port()
        for rank in (0, 1):
            (tmp_path / str(rank)).mkdir(exist_ok=True)
            flags = {"hosts": 2, "host_rank": rank, "master_addr": "127.0.0.1", "master_port": port}
            environ = {"TMPDIR": str(tmp_path), **environs[rank]}
            log = tmp_path / f"{rank}.log"
            started.append(start(cwd=tmp_path / str(rank), log=log, env=environ, **flags | job | changes[rank]))
        return started[-2:]

    yield run
    for process in started:
        process.kill()
        process.wait()


def causes(folder):
    return [(folder / str(rank) / "out" / "failure").read_text().splitlines()[0] for rank in (0, 1)]


def test_each_host_reports_its_own_error_or_the_lost_peer(plain, tmp_path, hosts):
    processes = hosts(plain[0] | {"restarts": 1}, environs=({}, {"TRAP": "step:5:raise", "TRAP_RANK": "1"}))
    assert [process.wait() for process in processes] == [1, 1]
    lost, own = causes(tmp_path)
    assert own.startswith("ValueError: the bottom fell out")
    assert lost.startswith("Lost a peer: host 1 failed. ValueError")


def test_a_frozen_host_fails_the_other(plain, tmp_path, hosts):
    environs = ({"TRAP": "step:5:hang"}, {})
    leader, other = hosts(plain[0] | {"peer_timeout": 5}, environs)
    wait_until(lambda: "trapped" in (tmp_path / "0.log").read_text())
    for process in (psutil.Process(leader.pid), *psutil.Process(leader.pid).children()):
        process.suspend()
    assert other.wait() == 1
    assert (tmp_path / "1" / "out" / "failure").read_text().startswith("Lost a peer: host 0 has not answered for 5 s")


@pytest.mark.parametrize("change", [{"lr": 0.1}, {"epochs": 1}], ids=str)
def test_hosts_with_different_jobs_are_refused(plain, tmp_path, hosts, change):
    processes = hosts(plain[0], changes=({}, change))
    assert [process.wait() for process in processes] == [2, 2]
    assert all("was given another job" in cause for cause in causes(tmp_path))


def test_a_host_that_never_comes_is_named(plain, tmp_path):
    flags = {"hosts": 2, "host_rank": 1, "master_addr": "127.0.0.1", "master_port": free_port(), "join_timeout": 1}
    assert "host 0 did not join within 1 s" in wellcar(cwd=tmp_path, expect=1, **plain[0] | flags).stderr


def test_a_host_waits_until_the_leaders_name_resolves(monkeypatch):
    from wellcar import Settings
    from wellcar.job.job import Cluster
    from wellcar.supervisor import hosts as peers

    port, connect, tries = free_port(), peers.socket.create_connection, []

    def slow_dns(address, timeout):
        tries.append(address)
        if len(tries) < 3:
            raise peers.socket.gaierror(-2, "Name or service not known")
        return connect(("127.0.0.1", address[1]), timeout)

    monkeypatch.setattr(peers.socket, "create_connection", slow_dns)
    leader = peers.Hosts(Cluster(2, 0, port=port), Settings())
    leader.tell(stage=1, signature="job")
    follower = peers.Hosts(Cluster(2, 1, "algo-1", port), Settings())
    follower.gather("job")
    assert (len(tries), follower.master_address) == (3, "127.0.0.1")


def test_uneven_and_empty_shards_train_as_the_whole_data_does(plain, tmp_path, hosts):
    job, expected = plain
    lines = job["train"].read_text().splitlines(keepends=True)
    shards = [
        {"train/part-1": lines[5:8]},
        {"train/part-0": lines[:5], "train/part-2": lines[8:], "validation/all": [job["validation"].read_text()]},
    ]
    channels = {name: {"S3DistributionType": "ShardedByS3Key"} for name in ("train", "validation")}
    environs = []
    for host, files in zip(("algo-1", "algo-2"), shards, strict=True):
        environs.append(opt_ml(tmp_path / host, channels=channels, hosts=("algo-1", "algo-2"), current=host))
        for name, content in files.items():
            (tmp_path / host / "input" / "data" / name).write_text("".join(content))
    settings = {name: value for name, value in job.items() if name not in ("train", "validation", "output_dir")}
    assert [process.wait() for process in hosts(settings, environs)] == [0, 0], (tmp_path / "0.log").read_text()
    assert_close(tmp_path / "algo-1" / "output" / "data", expected, tmp_path / "algo-1" / "model")
    assert not os.listdir(tmp_path / "algo-2" / "model")
    assert not metric_lines((tmp_path / "1.log").read_text())
