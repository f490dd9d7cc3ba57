"""The setting `stream`: whose it is, what it leaves undone, and the fingerprint of what it names."""

import random
import tarfile

import pytest

from support.opt_ml import opt_ml
from support.streamed import serve_s3, staged
from wellcar import UserError
from wellcar.job.channel import Shard
from wellcar.job.fingerprint import stream_samples
from wellcar.storage.shards import list_shards

TASK = """
import wellcar

class Own(wellcar.Task):
    {settings}

    def dataset(self, channel):
        stream = wellcar.Shards(channel)
        return stream
"""
DECLARED = "class Settings(wellcar.Settings):\n        stream: str = 'left'\n        stream_cache: str = 'none'"
FILES = {"a/1.jsonl": b'{"text": "one"}\n', "a-2.jsonl": b'{"text": "two"}\n', "empty.jsonl": b""}


@pytest.fixture
def s3(monkeypatch):
    yield from serve_s3(monkeypatch)


def folder_of(folder, files=FILES):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def own_task(folder, settings=""):
    (folder / "own.py").write_text(TASK.format(settings=settings))
    return f"{folder}/own.py:Own"


def streamed(job):
    return [name for name, channel in job.channels.items() if channel.streamed]


@pytest.mark.parametrize("task", ["lm", "own"])
def test_every_spelling_makes_one_job_and_the_cache_does_not_count(tmp_path, task):
    job = {"train": folder_of(tmp_path / "data"), "task": own_task(tmp_path) if task == "own" else task}
    spellings = [["--stream"], ["--stream=True"], ["--wellcar-stream", "training"], ["--stream", "--stream_cache=1GB"]]
    jobs = [staged(tmp_path, *words, **job) for words in spellings]
    assert [streamed(one) for one in jobs] == [["train"]] * 4
    assert jobs[-1].settings.wellcar_stream_cache == 10**9
    plain = [staged(tmp_path, *words, **job) for words in ([], ["--no-stream"], ["--stream", "false"])]
    assert not any(map(streamed, plain))
    (with_stream,), (without,) = ({one.identity.fingerprint for one in group} for group in (jobs, plain))
    assert with_stream != without


def test_a_list_names_the_channels_and_no_task_means_lm(tmp_path):
    data = folder_of(tmp_path / "data")
    job = staged(tmp_path, f"--channel=extra={data}", stream="extra,train", train=data, validation=data)
    assert (sorted(streamed(job)), job.settings.task) == (["extra", "train"], "lm")


def test_a_tasks_own_stream_stays_its_own_even_if_its_project_is_a_channel(tmp_path, s3):
    own_task(tmp_path, DECLARED)
    with tarfile.open(tmp_path / "code.tar", "w") as archive:
        archive.add(tmp_path / "own.py", "packed.py")
    s3.put("code/code.tar", (tmp_path / "code.tar").read_bytes())
    s3.put("train/1.jsonl", b"{}\n")
    words = [f"--channel=code={s3.data_url}/code", "--stream=train", "--stream_cache=warm"]
    settings = {"task": "packed.py:Own", "source_dir": "code", "train": f"{s3.data_url}/train"}
    job = staged(tmp_path, *words, **settings)
    assert [file.read_bytes() for file in job.channels["train"].files()] == [b"{}\n"]
    assert job.identity.settings == {"task": "Own", "stream": "train", "stream_cache": "warm"}
    both = staged(tmp_path, *words, "--wellcar_stream", **settings)
    assert (streamed(both), both.values["stream"]) == (["train"], "train")


def test_a_scripts_stream_reaches_the_script(tmp_path):
    (tmp_path / "run.py").write_text("")
    job = staged(tmp_path, "--stream", script=tmp_path / "run.py", train=folder_of(tmp_path / "data"))
    assert (streamed(job), job.identity.settings["stream"]) == ([], True)
    with pytest.raises(UserError, match="Setting wellcar_stream is for lm"):
        staged(tmp_path, "--wellcar_stream", script=tmp_path / "run.py")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"task": task}, f"but the {task} task reads all") for task in ("tabular", "image", "text")),
        ({"target": "label"}, "but the tabular task reads all"),
        ({"stream": "trian"}, "'trian', which is no channel. Did you mean"),
        ({"stream": "init_from", "init_from": ".", "task": "lm"}, "init_from holds a model"),
        ({"stream_cache": "lots"}, "stream_cache cannot be 'lots': give a size"),
        ({"stream_cache": "-1"}, "give a size"),
        ({"train": "missing"}, "Channel train: cannot read .*missing: No such file"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        staged(tmp_path, **{"stream": "true", "train": folder_of(tmp_path / "data"), **settings})


def test_sagemakers_hyperparameter_streams_its_training_channel(tmp_path):
    environ = opt_ml(tmp_path / "ml", {"stream": "True"}, {"training": {"TrainingInputMode": "FastFile"}})
    folder_of(tmp_path / "ml/input/data/training")
    assert streamed(staged(tmp_path, environ=environ)) == ["train"]


def test_s3_is_not_downloaded_and_is_the_same_data_as_a_folder(tmp_path, s3):
    with pytest.raises(UserError, match=r"Channel train is empty: s3://.* holds no data"):
        staged(tmp_path, "--stream", train=s3.data_url)
    files = FILES | {"large.tar": random.Random(0).randbytes(5 << 20), "_SUCCESS": b""}
    for name, content in files.items():
        s3.put(name, content)
    remote = staged(tmp_path, "--stream", train=s3.data_url)
    local = staged(tmp_path, "--stream", train=folder_of(tmp_path / "data", files))
    assert not list(remote.scratch.iterdir())
    assert remote.identity.fingerprint == local.identity.fingerprint
    for job in (remote, local):
        names = [shard.name for shard in list_shards(job.channels["train"])]
        assert names == ["a/1.jsonl", "a-2.jsonl", "empty.jsonl", "large.tar"]
    for misuse in (lambda channel: channel.files(), lambda channel: channel.path.glob("*")):
        with pytest.raises(UserError, match=r"wellcar.Shards\(channel\), or leave out `stream`"):
            misuse(remote.channels["train"])


def test_ordinary_changes_make_another_fingerprint(tmp_path):
    large = random.Random(0).randbytes(9 << 20)
    files = {"small": b"x" * 100_000, "large": large}
    changes = [
        {},
        {"small": b"x" * 50_000 + b"y" + b"x" * 49_999},
        {"large": b"edit" + large[4:]},
        {"large": large[:-4] + b"edit"},
        {"large": large[: 4 << 20] + large[4 << 20 :][::-1]},
        {"large": large + b"more"},
        {"new": b"x"},
    ]
    versions = [*(files | change for change in changes), {"small": files["small"], "moved": large}]
    folders = [folder_of(tmp_path / str(index), version) for index, version in enumerate(versions)]
    assert len({staged(tmp_path, "--stream", train=folder).identity.fingerprint for folder in folders}) == len(folders)


@pytest.mark.parametrize(("files", "size"), [(1, 10**12), (100, 10**10), (100_000, 10**8), (100_000, 100_000)])
def test_the_fingerprint_reads_little_of_any_stream(files, size):
    sampled = list(stream_samples([Shard(str(index), size, None) for index in range(files)]))
    ranges = [one for _, ranges in sampled for one in ranges]
    assert len(ranges) <= 512
    assert sum(size for _, size in ranges) <= 16 << 20
    assert (sampled[0][0].name, sampled[-1][0].name) == ("0", str(files - 1))
