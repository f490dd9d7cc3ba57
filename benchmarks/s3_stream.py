"""Train on a stream from S3 that is ten times its cache: memory, disk, resuming, and each sample once an epoch.

    python benchmarks/s3_stream.py [--megabytes 1000] [--format jsonl] [flat] [resume] [ranks]

The job is a small task on wellcar.Shards, run through the real entrypoint. The store is moto's S3, on loopback.
`flat` samples the job's memory and scratch folder. `resume` kills it at three places, and starts it again each time
with an empty cache. `ranks` runs two epochs of a tenth of the data on 1, 2 and 3 ranks, with and without workers.
"""

import argparse
import contextlib
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.faulty_s3 import FaultyS3
from support.jobs import ROOT, assert_same_weights, read_json, start
from support.shards import write_shard
from support.stream_task import learnt_by_epoch
from support.streamed import disk_used

SHARDS, RECORD_BYTES, BATCH, CHECKPOINT_EVERY = 32, 4000, 256, 10
MOST_SECONDS, MOST_GROWTH = 5, 1.1
PARTS = ("flat", "resume", "ranks")


class Stream(NamedTuple):
    job: dict
    records: int
    size: int


class Sample(NamedTuple):
    steps: int
    memory: int
    cache: int
    scratch: int


def upload(s3: FaultyS3, folder: Path, prefix: str, megabytes: float, ending: str) -> Stream:
    each, chance, size = int(megabytes * 1e6 / SHARDS / RECORD_BYTES), random.Random(0), 0
    for number in range(SHARDS):
        ids = range(number * each, (number + 1) * each)
        records = [{"id": one, "noise": chance.randbytes(RECORD_BYTES // 2).hex()} for one in ids]
        file = write_shard(folder / f"{number:02}.{ending}", records, 1000)
        s3.put(f"{prefix}/{file.name}", file.read_bytes())
        size += file.stat().st_size
        file.unlink()
    job = {"task": f"{ROOT}/tests/support/stream_task.py:Streamed", "train": f"{s3.data_url}/{prefix}/"}
    job |= {"stream": "train", "stream_cache": size // 10, "batch_size": BATCH, "epochs": 1, "trackers": "none"}
    return Stream(job | {"output_dir": "out", "restarts": 0}, each * SHARDS, size)


def run(folder: Path, environ: dict, job: dict, expect: int = 0) -> list[Sample]:
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    environ = environ | {"TMPDIR": str(folder / "tmp"), "NOTES": str(folder), "OMP_NUM_THREADS": "1"}
    process, samples = start(cwd=folder, log=folder / "log", env=environ, **job), []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, FileNotFoundError):
            supervisor = psutil.Process(process.pid)
            memory = sum(one.memory_info().rss for one in (supervisor, *supervisor.children(recursive=True)))
            cache = sum(map(disk_used, folder.glob("tmp/*/stream-cache")))
            steps = (folder / "rank-0").read_bytes().count(b"\n")
            samples.append(Sample(steps, memory, cache, disk_used(folder / "tmp")))
        time.sleep(0.1)
    if process.returncode != expect:
        sys.exit((folder / "log").read_text()[-3000:])
    return samples


def flat(stream: Stream, samples: list[Sample]) -> bool:
    steps, limit, peaks = -(-stream.records // BATCH), stream.job["stream_cache"], []
    print(f"\n{stream.size / 1e6:,.0f} MB in {SHARDS} shards, with a cache of {limit / 1e6:,.1f} MB.\n")
    print("| fifth of the epoch | most resident memory | most in the cache | most in the temporary folder |")
    print("|---|---|---|---|")
    for fifth, group in itertools.groupby(samples, lambda sample: sample.steps * 5 // steps):
        if fifth < 5:
            peaks.append(peak := Sample(*map(max, zip(*group, strict=True))))
            print(f"| {fifth + 1} |", *(f"{size / 1e6:,.1f} MB |" for size in peak[1:]))
    return max(sample.cache for sample in samples) <= limit and peaks[-1].memory <= MOST_GROWTH * peaks[1].memory


def resume(stream: Stream, folder: Path, environ: dict, undisturbed: Path) -> bool:
    steps, good = stream.records // BATCH, True
    kills = [max(int(share * steps), CHECKPOINT_EVERY + 5) for share in (0.05, 0.5, 0.95)]
    environ = environ | {"KILL_AT": " ".join(map(str, kills))}
    job = stream.job | {"checkpoint_every": CHECKPOINT_EVERY}
    run(folder, environ, job, expect=1)
    print("\n| resumed at step | from the checkpoint to the end of the first step |\n|---|---|")
    for kill in kills:
        run(folder, environ, job, expect=0 if kill == kills[-1] else 1)
        step, seconds = read_json(folder / "first-step")
        print(f"| {step - 1:,} of {steps + 1:,} | {seconds:.2f} s |")
        good &= step > 1 and seconds <= MOST_SECONDS
    assert_same_weights(folder / "out" / "model", undisturbed / "out" / "model")
    print("\nAfter three kills, the weights are bit-identical to those of the undisturbed job.")
    return good and learnt_by_epoch(folder) == [list(range(stream.records))]


def ranks(stream: Stream, folder: Path, environ: dict) -> bool:
    good = True
    print("\n| ranks | workers | each sample once in each of two epochs | most in the cache |\n|---|---|---|---|")
    for processes, workers in itertools.product((1, 2, 3), (0, 2)):
        place = folder / f"{processes}-{workers}"
        samples = run(place, environ, stream.job | {"processes": processes, "workers": workers, "epochs": 2})
        once = learnt_by_epoch(place) == [list(range(stream.records))] * 2
        most, limit = max(sample.cache for sample in samples), stream.job["stream_cache"]
        print(f"| {processes} | {workers} | {'yes' if once else 'NO'} | {most / 1e6:.1f} of {limit / 1e6:.1f} MB |")
        good &= once and most <= limit
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--megabytes", type=float, default=1000, help="of records, before any compression")
    parser.add_argument("--format", default="jsonl", help="jsonl, jsonl.gz, parquet, tar and so on")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    parts, verdicts = options.parts or PARTS, {}
    with tempfile.TemporaryDirectory() as name, FaultyS3() as s3:
        folder = Path(name)
        if "flat" in parts or "resume" in parts:
            stream = upload(s3, folder, "large", options.megabytes, options.format)
            verdicts["flat"] = flat(stream, run(folder / "flat", s3.env, stream.job))
            if "resume" in parts:
                verdicts["resume"] = resume(stream, folder / "resume", s3.env, folder / "flat")
        if "ranks" in parts:
            stream = upload(s3, folder, "small", options.megabytes / 10, options.format)
            verdicts["ranks"] = ranks(stream, folder, s3.env)
    if missed := [part for part, good in verdicts.items() if not good]:
        sys.exit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
