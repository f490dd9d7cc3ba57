"""Streamed objects on moto's S3, and the cache of their blocks."""

import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys

import pytest

from support.jobs import wait_until
from support.streamed import disk_used, serve_s3, staged
from wellcar import UserError
from wellcar.storage import background, s3_file
from wellcar.storage.block_cache import BlockCache
from wellcar.storage.shards import list_shards, open_shard

BLOCK = 1 << 17
CONTENT = random.Random(0).randbytes(10 * BLOCK + 123)
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def s3(monkeypatch):
    yield from serve_s3(monkeypatch)


@pytest.fixture
def stream(tmp_path, s3, monkeypatch):
    """Returns a function that opens the one object, in a job with that `stream_cache`."""
    monkeypatch.setattr(s3_file, "BLOCK_BYTES", BLOCK)
    s3.put("one.tar", CONTENT)

    def opener(cache=0):
        channel = staged(tmp_path, "--stream", train=s3.data_url, stream_cache=cache).channels["train"]
        s3.ranges.clear()
        return lambda: open_shard(channel, *list_shards(channel))

    return opener


def test_it_reads_and_seeks_as_a_file_does(stream, tmp_path):
    (tmp_path / "copy").write_bytes(CONTENT)
    chance = random.Random(1)
    with stream()() as remote, (tmp_path / "copy").open("rb") as local:
        for _ in range(30):
            whence = chance.choice([os.SEEK_SET, os.SEEK_END])
            offset = chance.randrange(len(CONTENT)) * (-1 if whence == os.SEEK_END else 1)
            size = chance.choice([0, 1, BLOCK, 2 * BLOCK + 1])
            answers = [
                (file.seek(offset, whence), file.readline(), file.seek(5, os.SEEK_CUR), file.read(size), file.tell())
                for file in (remote, local)
            ]
            assert answers[0] == answers[1]
        remote.seek(len(CONTENT) + 7)
        assert remote.read() == b""


def test_a_look_costs_one_block_and_reading_on_fetches_ahead(stream, s3):
    with stream()() as file:
        file.seek(3 * BLOCK)
        file.read(8)
        assert [span for _, span in s3.ranges] == [f"bytes={3 * BLOCK}-{4 * BLOCK - 1}"]
        file.read(BLOCK - 8)
        wait_until(lambda: len(s3.ranges) == 3)
        assert file.read() == CONTENT[4 * BLOCK :]
    assert len(s3.ranges) == len(set(s3.ranges)) == 8


def test_the_cache_serves_the_start_of_a_shard_that_is_larger_than_itself(stream, s3, tmp_path):
    opened = stream(cache=4 * BLOCK)
    for _ in range(2):
        s3.ranges.clear()
        with opened() as file:
            assert file.read() == CONTENT
    # Three whole blocks, and the short last one.
    assert len(s3.ranges) == 11 - 4
    assert 3 * BLOCK < disk_used(*tmp_path.glob("*/stream-cache")) <= 4 * BLOCK


def test_a_cache_of_0_keeps_nothing(stream, tmp_path):
    with stream(cache=0)() as file:
        assert file.read() == CONTENT
    assert not list(tmp_path.glob("*/stream-cache"))


def test_a_broken_body_is_fetched_again_and_one_that_always_breaks_is_named(stream, s3):
    opened = stream()
    s3.bodies_to_cut = 3
    with opened() as file:
        assert file.read() == CONTENT
    s3.bodies_to_cut = 100
    with opened() as file, pytest.raises(OSError, match=r"broke off 6 times.*s3://.*/one\.tar"):
        file.read(1)


@pytest.mark.parametrize("content", [CONTENT[::-1], b"short", None], ids=["same size", "shorter", "deleted"])
def test_an_object_that_changes_is_named(stream, s3, content):
    with stream()() as file:
        file.read(1)
        s3.delete("one.tar") if content is None else s3.put("one.tar", content)
        with pytest.raises(UserError, match=r"s3://.*/one\.tar has been changed or deleted"):
            file.read()


def test_a_local_file_that_has_grown_is_named(tmp_path):
    (tmp_path / "one.jsonl").write_text("{}\n")
    channel = staged(tmp_path, "--stream", train=tmp_path / "one.jsonl").channels["train"]
    (tmp_path / "one.jsonl").write_text("{}\n{}\n")
    with pytest.raises(UserError, match=r"one\.jsonl has been changed"):
        open_shard(channel, *list_shards(channel))


def test_streamed_data_is_no_sign_of_life_from_the_checkpoints_store(stream):
    opened = stream()
    before = background._moved
    with opened() as file:
        file.read(1)
    assert background._moved == before


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_process_reads_on_while_its_parent_does(stream, s3):
    with stream()() as file:
        file.read(1)
        s3.fail("silent")
        file.read(BLOCK - 1)
        wait_until(lambda: s3.is_waited_for)
        child = FORK.Process(target=lambda: sys.exit(file.read() != CONTENT[BLOCK:]), daemon=True)
        child.start()
        s3.fail(None)
        assert file.read() == CONTENT[BLOCK:]
        child.join(120)
    assert child.exitcode == 0


READ_AND_LEAVE = """
import sys
from wellcar.job.channel import Channel
from wellcar.storage import s3_file, shards
s3_file.BLOCK_BYTES = {block}
with shards.open_shard(Channel("train", None), *shards.list_prefix({url!r})) as file:
    print(len(file.read(1)), flush=True)
    input()
    file.read({block} - 1)
    input()
"""


def test_a_silent_store_does_not_hold_up_the_exit(stream, s3):
    program = [sys.executable, "-c", READ_AND_LEAVE.format(block=BLOCK, url=s3.data_url)]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
        assert reader.stdout.readline() == "1\n"
        s3.fail("silent")
        print(file=reader.stdin, flush=True)
        wait_until(lambda: s3.is_waited_for)
        reader.communicate("\n", timeout=120)
    assert reader.returncode == 0


def block_of(number):
    return bytes([number]) * 50_000


def fill(folder, limit, numbers):
    cache = BlockCache(folder, limit)
    for number in numbers:
        cache.put(str(number), block_of(number))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_ranks_share_the_cache_and_its_limit(tmp_path):
    orders = [random.Random(rank).sample(range(200), 200) for rank in range(4)]
    ranks = [FORK.Process(target=fill, args=(tmp_path / "cache", 5_000_000, order)) for order in orders]
    for step in ("start", "join"):
        for rank in ranks:
            getattr(rank, step)()
    assert 4_500_000 < disk_used(tmp_path / "cache") <= 5_000_000
    found = {number: BlockCache(tmp_path / "cache", 0).get(str(number), 50_000) for number in range(200)}
    assert all(block in (None, block_of(number)) for number, block in found.items())


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("handler", "code"), [(signal.SIG_DFL, -signal.SIGXFSZ), (signal.SIG_IGN, 0)])
def test_a_rank_that_dies_in_a_write_or_has_no_room_leaves_no_half_block(tmp_path, handler, code):
    def write_half():
        signal.signal(signal.SIGXFSZ, handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (25_000, 25_000))
        fill(tmp_path / "cache", 80_000, [1])

    rank = FORK.Process(target=write_half)
    rank.start()
    rank.join()
    assert rank.exitcode == code
    cache = BlockCache(tmp_path / "cache", 80_000)
    assert cache.get("1", 50_000) is None
    cache.put("1", block_of(1))
    assert cache.get("1", 50_000) == block_of(1)
    assert disk_used(tmp_path / "cache") <= 80_000
