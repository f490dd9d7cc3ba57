"""Seconds that are paid for without training: starting, reading a table, saving and ending."""

import json
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import HERE, Bench, Verdict, ratios, show, wellcar
from generated import write_table
from running import Contender, Running
from wellcar.journal.reader import history

BARE = """
import time, torch
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(64, 8)).sum().backward()
optimizer.step()
print(time.time())
"""
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
READ_CSV = "import sys, time, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1]); print(time.time())"


def start(bench: Bench) -> list[Verdict]:
    table = write_table(bench.work / "small.csv", rows=2000)

    def ours() -> float:
        with bench.run(wellcar(train=table, target="label", max_steps=1)) as job:
            return _step_times(job)[0] - job.started

    found = bench.interleave({"a bare script": partial(_until_printed, bench, BARE), "wellcar": ours})
    show(found, "from process start to first step", "seconds", 2)
    return [Verdict("start to first step, against a bare script", ratios(*[*found.values()][::-1]), 1.5, False)]


def end(bench: Bench) -> list[Verdict]:
    job = {"train": write_table(bench.work / "medium.csv", rows=20_000), "target": "label", "patience": 0}
    steps, wanted = 2000, bench.scaled(60)

    def ours() -> float:
        """A run that turns out too short only says how many steps the next needs."""
        nonlocal steps
        while True:
            with bench.run(wellcar(**job, max_steps=steps)) as run:
                times = _step_times(run)
                if "has not confirmed" in run.output:
                    sys.exit(run.output)
            print(f"{steps:,} steps in {(seconds := times[-1] - times[0]):.0f} s", file=sys.stderr)
            if seconds >= wanted:
                return run.ended - times[-1]
            steps = int(round(steps * 1.3 * wanted / seconds, -1))  # Every tenth step is in the journal.

    return [Verdict("last step to exit, after a minute", bench.interleave({"end": ours})["end"], 3, False, " s")]


def answers(bench: Bench) -> list[Verdict]:
    def seconds(contender: Contender, expect: int) -> float:
        with bench.run(contender, expect=expect) as run:
            return run.ended - run.started

    typo = wellcar(train=write_table(bench.work / "small.csv", rows=2000), target="label", hiden=8)
    found = bench.interleave(
        {
            "`wellcar --help`": partial(seconds, Contender([sys.executable, "-m", "wellcar", "--help"]), expect=0),
            "a misspelt setting": partial(seconds, typo, expect=2),
        }
    )
    return [Verdict(name, values, 0.5, False, " s") for name, values in found.items()]


def checkpoint(bench: Bench) -> list[Verdict]:
    megabytes, every = bench.scaled(400), 40
    job = {"task": f"{HERE / 'jobs.py'}:Wide", "train": HERE / "jobs.py", "megabytes": megabytes, "optimizer": "adam"}
    job |= {"lr": 1e-6, "checkpoint_every": every, "max_steps": 4 * every + 1, "trackers": "none"}

    def saving() -> float:
        with bench.run(Contender([sys.executable, HERE / "loops.py", "save", megabytes], variables=ONE_THREAD)) as run:
            return statistics.median(map(float, run.output.split()[1:]))

    def ours() -> float:
        """From the end of a step to the start of the next, where a checkpoint comes between, after the first."""
        with bench.run(replace(wellcar(**job), variables=ONE_THREAD)) as run:
            starts, ends = run.times(), json.loads((run.folder / "ends.json").read_text())
        return statistics.median(starts[step] - ends[step - 1] for step in range(2 * every, len(starts), every))

    found = bench.interleave({"`torch.save`": saving, "wellcar": ours})
    show(found, f"a checkpoint of {megabytes} MB", "seconds", 3)
    return [
        Verdict("standing still for a checkpoint, against `torch.save`", ratios(*[*found.values()][::-1]), 1 / 3, False)
    ]


def large_csv(bench: Bench) -> list[Verdict]:
    megabytes, peaks = bench.scaled(1000), []
    table = write_table(bench.work / "large.csv", megabytes=megabytes)

    def ours() -> float:
        with bench.run(wellcar(train=table, target="label", max_steps=1), watch=True) as job:
            peaks.append(job.peak_bytes / 1e9)
            return _step_times(job)[0] - job.started

    found = bench.interleave({"`read_csv`": partial(_until_printed, bench, READ_CSV, table), "wellcar": ours})
    table.unlink()
    show(found, f"a CSV of {megabytes:,} MB", "seconds", 1)
    return [
        Verdict("large CSV to first step, against `read_csv`", ratios(*[*found.values()][::-1]), 4, False),
        Verdict("large CSV, peak memory of all processes", peaks, 1.5, False, " GB"),
    ]


def _until_printed(bench: Bench, program: str, *arguments: Path) -> float:
    with bench.run(Contender([sys.executable, "-c", program, *arguments])) as run:
        return float(run.output.split()[-1]) - run.started


def _step_times(job: Running) -> list[float]:
    events = history(job.folder / "outputs/latest/journal.jsonl")
    return [item["time"] / 1000 for item in events if item.get("scope") == "step"]
