"""Data for the toy task, and the settings that train it."""

import random
from pathlib import Path

from wellcar.journal.reader import history

TASK = f"{Path(__file__).with_name('tagger.py')}:Tagger"
TIMINGS = ("secs_time_per_epoch", "samples_per_sec", "tokens_per_sec", "peak_gpu_memory_mb")


def write_lines(path, count, seed):
    rng = random.Random(seed)
    words = [letter * length for letter in "abcdefgh" for length in range(1, 5)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(" ".join(rng.choices(words, k=rng.randint(1, 9))) + "\n" for _ in range(count)))
    return path


def toy_job(folder, validation_lines=19):
    """An epoch is six batches, and the last has one sample."""
    return {
        "task": TASK,
        "train": write_lines(folder / "data" / "train.txt", 41, 0),
        "validation": write_lines(folder / "data" / "validation.txt", validation_lines, 1),
        "test": write_lines(folder / "data" / "test.txt", 11, 2),
        "trackers": "none",
        "log_every": 1,
        "stop_timeout": 120,
    }


def points(output, scopes=("step", "epoch", "final")):
    """Every point in a run's journal but the timings, as (name, step, value)."""
    return sorted(
        (name, item["step"], value)
        for item in history(output / "journal.jsonl")
        if item["kind"] == "metrics" and item["scope"] in scopes
        for name, value in item["values"].items()
        if name in ("lr", "batch_loss") or (item["scope"] != "step" and name not in TIMINGS)
    )


def series(output, name):
    """One metric's value at each step."""
    items = (item for item in history(output / "journal.jsonl") if item["kind"] == "metrics")
    return {item["step"]: item["values"][name] for item in items if name in item["values"]}


def statuses(output):
    return [item["status"] for item in history(output / "journal.jsonl") if item["kind"] == "status"]
