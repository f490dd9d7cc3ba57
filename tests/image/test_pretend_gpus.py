"""Every built-in task takes CUDA's branches in the real image, with no network."""

import csv

import pytest

from support import gpus
from support.containers import docker, flags, open_folder, options
from support.jobs import metric_lines, read_json
from support.real_jobs import write_jobs
from support.toy import series
from wellcar.journal.facts import Facts

SEARCH_PATH = "/pretend:/opt/venv/bin:/usr/bin:/bin"
# The only wait in a step is transformers' own: it looks whether a batch has any padding.
WAITS = {"text": {("transformers/masking_utils.py", "_ignore_bidirectional_mask_sdpa")}}
CASES = [(name, count, "ddp") for name in ("tabular", "image", "text", "lm", "lora") for count in (1, 2)]
CASES += [("lm", 2, "fsdp"), ("lora", 2, "fsdp")]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = open_folder(tmp_path_factory.mktemp("real"))
    return folder, write_jobs(folder)


@pytest.mark.parametrize(("name", "count", "strategy"), CASES)
def test_it_trains_stops_resumes_exports_and_predicts(image, real, start, tmp_path, name, count, strategy):
    data, (settings, inputs, rows) = real[0], real[1][name]
    log, output = open_folder(tmp_path / "gpu"), open_folder(tmp_path) / "out"
    volumes = {data: "/data:ro", gpus.FOLDER: "/pretend:ro", tmp_path: "/work"}
    env = {"PYTHONPATH": "/pretend", "PATH": SEARCH_PATH, "PRETEND_GPUS": count, "PRETEND_GPU_LOG": "/work/gpu"}
    run = [*options(volumes, env), "--workdir=/data", image]
    job = settings | {"processes": count, "strategy": strategy, "output_dir": "/work/out", "trackers": "none"}
    job |= {"log_every": 1, "stop_timeout": 200, "patience": 0}

    first = start(*run, *flags(job | {"epochs": 1000, "schedule": "constant", "warmup": 0}))
    first.wait_for("## val_loss ##")
    docker("stop", "--time=300", first.name)
    assert first.exit_code() == 143, first.log()
    assert read_json(output / "model" / "model.json")["complete"] is False
    stopped = max(series(output, "batch_loss"))

    second = docker("run", "--rm", *run, *flags(job | {"max_steps": stopped + 8, "schedule": "constant", "warmup": 0}))
    assert f"Resumed from the checkpoint at step {stopped}," in second
    assert "on cuda:0 (Pretend GPU)" in second
    assert read_json(output / "model" / "model.json")["complete"] is True
    losses = series(output, "batch_loss")
    assert list(losses) == list(range(1, stopped + 9))
    assert sum(losses[step] for step in range(stopped + 1, stopped + 9)) < sum(losses[step] for step in range(1, 9))
    assert metric_lines(second)["peak_gpu_memory_mb"][-1] > 0
    assert ("tokens_per_sec" in metric_lines(second)) == (name in ("text", "lm", "lora"))
    assert Facts().read(output / "journal.jsonl").tags["gpu_driver"] == "580.0.1"
    assert gpus.waits_in_steps(log) == WAITS.get(name, set())
    assert bool(gpus.events(log, "flash")) == (name in ("lm", "lora"))
    assert {(event["rank"], event["gpu"]) for event in gpus.events(log, "context")} == {(n, n) for n in range(count)}

    contexts = len(gpus.events(log, "context"))
    docker("run", "--rm", *run, "predict", "/work/out/model", inputs, "--output=/work/predicted.csv")
    assert len(gpus.events(log, "context")) == contexts + 1
    with open(tmp_path / "predicted.csv", newline="") as file:
        assert len(list(csv.DictReader(file))) == rows


def test_the_image_holds_nothing_of_the_pretend_gpu(image):
    search = "find / -xdev -name nvidia-smi -o -name 'pretend*' -path '*wellcar*' -o -name pretend_gpu -o -name pretend"
    assert docker("run", "--rm", *options(), "--entrypoint=sh", image, "-c", search) == ""
