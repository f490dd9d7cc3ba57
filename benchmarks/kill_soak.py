"""Kill a job again and again, and check that it ends on the weights and metrics of an undisturbed run.

    python benchmarks/kill_soak.py --kills 100 [--processes 3] [--seed 0]
    python benchmarks/kill_soak.py --kills 30 --inside [--processes 3 | --image wellcar:latest]

The job is the tests' toy task, with shuffling, dropout and augmentation, run through the real entrypoint. Half of the
kills are timed by the clock from outside; the others are placed in a step, a batch's loading, scoring, a checkpoint's
writing or the export.

With --inside, a rank or a data worker is killed or frozen, and the job must heal with no help. With --image, it is
two containers of that image.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inside_faults import soak_inside

from support.jobs import assert_same_weights, start, wait_until, wellcar
from support.toy import points, toy_job

# The most times that each moment is let pass before the kill.
MOMENTS = {"step": 12, "load": 30, "score": 5, "checkpoint": 3, "manifest": 3}


def kill_once(folder: Path, job: dict, rng: random.Random, last: bool) -> str | None:
    """Returns what kind of kill it was, or None if the job ended first."""
    number, log = rng.choice([signal.SIGTERM, signal.SIGKILL]), folder / "log"
    moment = "export" if last else rng.choice([*MOMENTS, *["clock"] * len(MOMENTS)])
    log.write_text("")
    environ = {"TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
    if moment != "clock":
        environ["TRAP"] = f"{moment}:{rng.randint(1, MOMENTS.get(moment, 1))}:{number.name}"
    process = start(cwd=folder, log=log, env=environ, **job)
    if moment == "clock":
        if rng.random() < 0.8:
            wait_until(lambda: "in an epoch" in log.read_text() or process.poll() is not None)
        time.sleep(rng.uniform(0, 0.3))
        process.send_signal(number)
    code = process.wait()
    if code not in (0, 143, -number):
        sys.exit(f"Exit code {code} after {number.name} at {moment}:\n{log.read_text()}")
    return f"{number.name} {moment}" if code else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--in-a-row", type=int, default=10, help="kills of one job before it may finish")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", action="store_true")
    parser.add_argument("--image")
    options = parser.parse_args()
    rng, kills, jobs, one_thread = random.Random(options.seed), Counter[str](), 0, {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = toy_job(folder) | {"epochs": 40, "lr": 0.002, "schedule": "cosine", "checkpoint_every": 4}
        job |= {"processes": options.processes, "strategy": options.strategy}
        if options.inside:
            soak_inside(folder, job, rng, options)
            return
        wellcar(cwd=folder, env=one_thread, output_dir="undisturbed", **job)
        while kills.total() < options.kills:
            jobs += 1
            job["output_dir"] = output = folder / f"job-{jobs}"
            for left in reversed(range(min(options.in_a_row, options.kills - kills.total()))):
                if not (kind := kill_once(folder, job, rng, last=not left)):
                    break
                kills[kind] += 1
            wellcar(cwd=folder, env=one_thread, **job)
            assert_same_weights(output / "model", folder / "undisturbed" / "model")
            assert points(output) == points(folder / "undisturbed"), "the metrics differ"
            print(f"Job {jobs} is bit-identical; {kills.total()} kills so far.", flush=True)
    print(", ".join(f"{kind}: {count}" for kind, count in sorted(kills.items())))


if __name__ == "__main__":
    main()
