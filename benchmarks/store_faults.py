"""Run a job through outages of its checkpoint store, and check that it ends with its model, or stops on time.

    python benchmarks/store_faults.py [--outage 60] [CASE ...]

The job is the tests' toy task with a pause in each step, run through the real entrypoint with the default
stop_timeout. The store is moto's S3 behind a faulty proxy, on loopback. The cases run side by side.
"""

import argparse
import contextlib
import itertools
import math
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.faulty_s3 import FaultyS3
from support.jobs import ROOT, assert_same_weights, read_json, start, wait_until, wellcar
from support.toy import toy_job
from wellcar.journal.reader import history

STOP_TIMEOUT, STEP_SECONDS, STEPS_IN_AN_EPOCH, LONGEST_GAP = 8, 0.2, 6, 5
TASK = f"""
import os, sys, time
sys.path.append({str(ROOT / "tests" / "support")!r})
from tagger import Tagger

class Paced(Tagger):
    def loss(self, model, batch):
        time.sleep(float(os.environ.get("PAUSE", 0)) * model.training)
        return super().loss(model, batch)
"""


class Case(NamedTuple):
    fault: str
    ends: bool = False
    """Whether the store comes back after `--outage`."""
    stopped: bool = False


CASES = {
    "503": Case("503", ends=True),
    "silent": Case("silent", ends=True),
    "refused-for-good": Case("refuses writes"),
    "silent-for-good": Case("silent"),
    "stop-503": Case("503", stopped=True),
    "stop-refused": Case("refuses writes", stopped=True),
    "stop-silent": Case("silent", stopped=True),
}


def run(name: str, s3: FaultyS3, folder: Path, job: dict, outage: float) -> tuple[str, bool]:
    """A row of the table, and whether all was as it should be."""
    case, output, log = CASES[name], folder / name, folder / f"{name}.log"
    s3.fail(case.fault, outage if case.ends else math.inf, after_checkpoints=1)
    environ = s3.env | {"PAUSE": str(STEP_SECONDS), "OMP_NUM_THREADS": "1"}
    process = start(cwd=folder, log=log, env=environ, output_dir=output, checkpoint_dir=s3.url, **job)
    if case.stopped:
        wait_until(s3.fault)
        time.sleep(outage / 2)
        process.send_signal(signal.SIGTERM)
    signalled = time.time()
    code, ended = process.wait(), time.time()
    steps = [item for item in history(output / "journal.jsonl") if item.get("scope") == "epoch"]
    times = [item["time"] / 1000 for item in steps]
    gap = max(later - sooner for sooner, later in itertools.pairwise(times))
    exit_seconds = ended - (signalled if case.stopped else times[-1])
    complete, stored = read_json(output / "model" / "model.json")["complete"], s3.stored_steps()[-1]
    good = gap < LONGEST_GAP and "Warning: The checkpoint of step" in log.read_text()
    if case.stopped:
        honest = code == 1 and "could not be stored" in (output / "failure").read_text().splitlines()[0]
        good &= honest and not complete and exit_seconds <= STOP_TIMEOUT
    else:
        assert_same_weights(output / "model", folder / "undisturbed" / "model")
        good &= code == 0 and complete and (stored == steps[-1]["step"]) == case.ends
    model = "bit-identical" if complete else "incomplete"
    row = f"| {name} | {code} | {model} | {stored} of {steps[-1]['step']} | {gap:.1f} s | {exit_seconds:.1f} s |"
    return row + ("" if good else f" MISSED\n{log.read_text()[-2000:]}"), good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--outage", type=float, default=60, help="seconds; a stop comes after half of that")
    options = parser.parse_args()
    names = options.cases or list(CASES)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as servers:
        folder = Path(name)
        (folder / "paced.py").write_text(TASK)
        epochs = math.ceil((options.outage + 35) / STEP_SECONDS / STEPS_IN_AN_EPOCH)
        job = toy_job(folder) | {"task": "paced.py:Paced", "epochs": epochs, "lr": 0.002}
        job |= {"checkpoint_every": "5s", "stop_timeout": STOP_TIMEOUT}
        wellcar(cwd=folder, env={"OMP_NUM_THREADS": "1"}, output_dir="undisturbed", **job)
        stores = {name: servers.enter_context(FaultyS3()) for name in names}
        with ThreadPoolExecutor(len(names)) as pool:
            results = list(pool.map(lambda name: run(name, stores[name], folder, job, options.outage), names))
    print("| case | exit code | model | last step in the store | longest epoch | from last step or stop to exit |")
    print("|---|---|---|---|---|---|", *(row for row, _ in results), sep="\n")
    sys.exit(not all(good for _, good in results))


if __name__ == "__main__":
    main()
