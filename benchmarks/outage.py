"""Train one job with no tracker, then with an MLflow server that is 50 ms away, dead, or never answers.

python benchmarks/outage.py [--steps 10000] [--rounds 3] [--tracking_timeout 30]

Every step is logged. The pace is taken from the journal, from the first step to the last, and each figure is the median
of the rounds. The server is a real one on this machine, so its own CPU use counts against the job that it serves.
"""

import argparse
import logging
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from wellcar.journal.events import FILE_NAME
from wellcar.journal.reader import history

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.jobs import wellcar
from support.mlflow_server import MlflowServer, Proxy, points, runs

NONE, SLOW, DEAD, SILENT = CASES = ("no tracker", "50 ms away", "dead", "never answers")
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def write_table(path):
    rng = random.Random(0)
    rows = [[rng.random() for _ in range(8)] for _ in range(20_000)]
    path.write_text("a,b,c,d,e,f,g,h,y\n" + "".join(f"{','.join(map(str, row))},{sum(row) > 4}\n" for row in rows))


def measure(case, name, server, args):
    """Steps per second, seconds from the last step to exit, and the steps that the server has."""
    job = {"train": "table.csv", "target": "y", "batch_size": 32, "patience": 0, "log_every": 1, "output_dir": name}
    job |= {"max_steps": args.steps, "tracking_timeout": args.tracking_timeout, "trackers": "none"}
    with Proxy(server, listening=case != DEAD, latency=0.05) as proxy:
        if case == SILENT:
            proxy.faults[""] = "hang"
        if case != NONE:
            job |= {"trackers": "mlflow", "mlflow_uri": proxy.uri, "experiment": name}
        wellcar(cwd=server.folder, **job)
        ended = time.time()
    times = [item["time"] / 1000 for item in history(server.folder / name / FILE_NAME) if item.get("scope") == "step"]
    arrived = sum(len(points(server.client, run.info.run_id, "batch_loss")) for run in runs(server.client, name))
    return (len(times) - 1) / (times[-1] - times[0]), ended - times[-1], arrived


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tracking_timeout", type=float, default=30)
    args = parser.parse_args()
    os.environ.update(OFFLINE, OMP_NUM_THREADS="1")
    # sagemaker-mlflow warns on every request to another server.
    logging.getLogger("mlflow.tracking.request_header.registry").disabled = True
    results = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as folder, MlflowServer(Path(folder)) as server:
        write_table(server.folder / "table.csv")
        for turn in range(args.rounds):
            for index, case in enumerate(CASES):
                results[case].append(measure(case, f"run-{turn}-{index}", server, args))
    print("| tracker | steps/s | ratio (range) | seconds to exit | steps delivered |\n|---|---|---|---|---|")
    for case, found in results.items():
        pace, waited, arrived = map(statistics.median, zip(*found, strict=True))
        ratios = [one[0] / alone[0] for one, alone in zip(found, results[NONE], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {case} | {pace:.0f} | {ratio} | {waited:.1f} | {arrived:,.0f} of {args.steps:,} |")
    late = [case for case in CASES[1:] if max(waited for _, waited, _ in results[case]) > args.tracking_timeout]
    return f"Exited after the deadline: {', '.join(late)}." if late else None


if __name__ == "__main__":
    sys.exit(main())
