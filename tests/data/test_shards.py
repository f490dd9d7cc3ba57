"""Shards give each record once, in an order that resumes at any batch, on any number of ranks."""

import dataclasses
import gzip
import itertools
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from support.shards import id_of, tar_bytes, write_numbered, write_shard
from wellcar import Channel, Shards, UserError
from wellcar.data.shards import files

ENDINGS = ["jsonl", "jsonl.gz", "json.zst", "ndjson.xz", "parquet", "tar", "tar.gz", "tar.zst"]


@pytest.fixture(autouse=True)
def small_spans(monkeypatch):
    monkeypatch.setattr(files, "_SMALLEST_SPAN", 300)


def shards(path, transform=id_of, **options):
    return Shards(Channel("train", path), transform, **options)


def everywhere(data, ranks):
    return [data.wellcar_files()[1]] * ranks


def read(data, place, seed=1, size=4):
    """Each batch's samples, and the place after it as a checkpoint holds it."""
    batches = data.wellcar_batches(place, seed, lambda _: size)
    return [(data.wellcar_samples(records), after.to_json()) for records, after in batches]


def flat(batches):
    return [sample for samples, _ in batches for sample in samples]


def epoch(data, ranks=1, seed=1):
    return [read(data, data.wellcar_start(everywhere(data, ranks), rank, seed), seed) for rank in range(ranks)]


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_goes_on_from_any_batch_with_the_same_batches(tmp_path, ending):
    data = shards(write_numbered(tmp_path, ending, [40, 1, 23, 9, 17, 30]), buffer=14)
    (whole,) = epoch(data)
    assert sorted(flat(whole)) == list(data) == list(range(120)) != flat(whole)
    for done, (_, saved) in enumerate(whole, 1):
        place, exact = data.wellcar_resume([saved], everywhere(data, 1), 0)
        assert exact
        assert read(data, place) == whole[done:]


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["jsonl", "jsonl.gz", "parquet", "tar"]),
    st.lists(st.integers(1, 50), min_size=1, max_size=5),
    st.integers(1, 40),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), min_size=1, max_size=4),
)
def test_each_record_is_seen_once_however_the_ranks_change(tmp_path_factory, ending, counts, buffer, lives):
    data = shards(write_numbered(tmp_path_factory.mktemp("shards"), ending, counts), buffer=buffer)
    seen, saved = [], None
    for ranks, steps in [*lives, (lives[0][0], 10**6)]:
        held = everywhere(data, ranks)
        places = [
            data.wellcar_resume(saved, held, rank)[0] if saved else data.wellcar_start(held, rank, 5)
            for rank in range(ranks)
        ]
        taken = [read(data, place, rank)[:steps] for rank, place in enumerate(places)]
        seen += flat(itertools.chain(*taken))
        saved = [some[-1][1] if some else place.to_json() for some, place in zip(taken, places, strict=True)]
    assert sorted(seen) == list(range(sum(counts)))


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "tar"])
@pytest.mark.parametrize("counts", [[600], [400, 150, 50]])
def test_ranks_get_about_as_many_records_from_few_or_uneven_files(tmp_path, ending, counts):
    by_rank = epoch(shards(write_numbered(tmp_path, ending, counts)), ranks=3)
    assert [len(flat(batches)) for batches in by_rank] == pytest.approx([200] * 3, rel=0.12)


def test_hosts_read_only_their_own_files_and_go_on_when_the_files_move(tmp_path, monkeypatch):
    listed = files.list_shards(Channel("train", write_numbered(tmp_path, "jsonl", [30, 20, 10])))

    def ranks_with(*owned):
        found = []
        for numbers in owned:
            seen = [one if at in numbers else dataclasses.replace(one, location=None) for at, one in enumerate(listed)]
            monkeypatch.setattr(files, "list_shards", lambda _, seen=seen: seen)
            found.append(shards(tmp_path, buffer=16))
        return enumerate(found), [data.wellcar_files()[1] for data in found]

    ranks, held = ranks_with({0, 2}, {0, 2}, {1}, set())
    before = [read(data, data.wellcar_start(held, rank, 3))[:2] for rank, data in ranks]
    assert set(flat(before[2])) < set(range(30, 50))
    saved = [batches[-1][1] if batches else None for batches in before]
    ranks, held = ranks_with({1}, {2}, set(), {0})
    after = [read(data, data.wellcar_resume(saved, held, rank)[0]) for rank, data in ranks]
    assert sorted(flat(itertools.chain(*before, *after))) == list(range(60))


def test_a_buffer_mixes_several_shards_and_each_seed_gives_another_order(tmp_path):
    data = shards(write_numbered(tmp_path, "tar", [50] * 12), buffer=40)
    starts = [{sample // 50 for sample in flat(epoch(data, seed=seed)[0])[:40]} for seed in (1, 2)]
    assert [len(start) for start in starts] == [4, 4]
    assert starts[0] != starts[1]
    assert flat(epoch(data, seed=None)[0]) == list(range(600))


def test_a_late_resume_opens_only_the_shards_that_are_left(tmp_path):
    data = shards(write_numbered(tmp_path, "jsonl.gz", [20] * 20), buffer=8)
    (whole,) = epoch(data)
    for number in {sample // 20 for sample in flat(whole[:50])} - {sample // 20 for sample in flat(whole[50:])}:
        (tmp_path / f"part-{number:03}.jsonl.gz").unlink()
    assert len(list(tmp_path.iterdir())) < 15
    assert read(data, data.wellcar_resume([whole[79][1]], everywhere(data, 1), 0)[0]) == whole[80:]


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n"),
        bytes.rstrip,
        lambda data: gzip.compress(data, 0),
        lambda data: gzip.compress(data[:500]) + gzip.compress(data[500:]),
    ],
)
def test_json_lines_as_people_save_them_give_the_same_records(tmp_path, saved):
    (file,) = write_numbered(tmp_path, "jsonl", [90]).iterdir()
    file.write_bytes(saved(file.read_bytes()))
    assert sorted(flat(itertools.chain(*epoch(shards(file, buffer=9), ranks=2)))) == list(range(90))


def test_a_tar_gives_the_files_that_share_a_name_as_one_record(tmp_path):
    first = tar_bytes([("./a/._1.jpg", b"Finder"), ("./a/1.JPG", b"x"), ("./a/1.seg.png", b"y"), ("b.c/1.jpg", b"z")])
    (tmp_path / "joined.tar").write_bytes(first + tar_bytes([("a/1.jpg", b"")]))
    assert list(shards(tmp_path, None)) == [
        {"__key__": "a/1", "jpg": b"x", "seg.png": b"y"},
        {"__key__": "b.c/1", "jpg": b"z"},
        {"__key__": "a/1", "jpg": b""},
    ]


def test_a_link_in_a_tar_is_refused(tmp_path):
    (tmp_path / "1.txt").write_text("one")
    (tmp_path / "2.txt").hardlink_to(tmp_path / "1.txt")
    subprocess.run(["tar", "cf", "data.tar", "1.txt", "2.txt"], cwd=tmp_path, check=True)
    with pytest.raises(UserError, match=r"data.tar: 2.txt is a link"):
        list(shards(tmp_path / "data.tar", None))


def test_files_that_only_describe_the_data_are_left_out(tmp_path, capsys):
    write_numbered(tmp_path, "tar", [3])
    write_shard(tmp_path / "part-000.parquet", [{"id": 7}])
    (tmp_path / "part-000_stats.json").write_text("{}")
    (tmp_path / "README.md").write_text("Data")
    assert list(shards(tmp_path)) == [0, 1, 2]
    assert "leaving out part-000.parquet and 1 more" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "damage", "cause"),
    [
        ("jsonl", lambda data: data[:-9], "line 40: not valid JSON"),
        ("jsonl", lambda data: data.replace(b"\\u00e9", b"\xe9"), "line 2: not UTF-8"),
        ("jsonl", lambda data: data.decode().encode("utf-16"), "line 1: not UTF-8"),
        ("jsonl.gz", lambda data: data[:-20], "cut short"),
        ("jsonl.zst", lambda data: data[:-20], "cut short"),
        ("parquet", lambda data: data[:-20], "cut short"),
        ("tar", lambda data: data[:4096], "cut short"),
        ("tar", lambda data: data[:4200], "cut short"),
        ("tar", lambda data: data[:4096] + b"x" * 512 + data[4608:], "damaged"),
        ("tar", lambda _: tar_bytes([(name, b"0") for name in ("1.a", "2.a", "1.b")]), "tar --sort=name"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, ending, damage, cause):
    (file,) = write_numbered(tmp_path, ending, [40]).iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=f"{file.name}.*{cause}"):
        list(shards(file, None))
    with pytest.raises(UserError, match=file.name):
        epoch(shards(file, None))


def test_a_transform_can_leave_a_record_out_and_its_error_names_the_record(tmp_path):
    write_numbered(tmp_path, "parquet", [9])
    assert list(shards(tmp_path, lambda record: record["id"] % 3 or None)) == [1, 2] * 3
    with pytest.raises(ZeroDivisionError, match=r"part-000.parquet, row 6"):
        list(shards(tmp_path, lambda record: 1 / (record["id"] - 5)))


def test_other_files_are_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n")
    with pytest.raises(UserError, match=r"has rows.csv, but shards must be .jsonl"):
        shards(tmp_path)


def test_what_training_would_not_honour_is_refused(tmp_path):
    class Doubled(Shards):
        def __iter__(self):
            return (2 * sample for sample in super().__iter__())

    write_numbered(tmp_path, "jsonl", [3])
    with pytest.raises(UserError, match=r"would not call Doubled.__iter__"):
        Doubled(Channel("train", tmp_path))
    with pytest.raises(TypeError, match="no DataLoader or Subset around it"):
        next(iter(DataLoader(shards(tmp_path), 2)))
