"""Pass a tenth of the points, then all of them, through the relay and the report, and compare the peak memory.

python benchmarks/million_points.py [--points 1000000] [--tracker mlflow|count]

`mlflow` is the embedded SQLite store. `count` only counts, and so measures the relay alone.
"""

import argparse
import contextlib
import resource
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import wellcar
from wellcar.journal.events import FILE_NAME, FORMAT_VERSION
from wellcar.journal.writer import Journal, event
from wellcar.report.page import write_report
from wellcar.settings.schema import Settings
from wellcar.tracking.relay.plan import plan_tracking
from wellcar.tracking.relay.relay import Relay

NAMES = ("batch_loss", "lr", "grad_norm", "step")
# A kept point takes over 100 bytes.
MOST_BYTES_A_POINT = 25


class Count(wellcar.Tracker):
    total = 0

    def log_metrics(self, points):
        self.total += sum(point.name in NAMES for point in points)

    def close(self):
        (self.run.output / "count").write_text(str(self.total))


def deliver(points, tracker, output):
    """Prints the points that arrived, and the peak bytes of the courier and of this process."""
    settings = Settings(trackers=["mlflow" if tracker == "mlflow" else f"{__file__}:Count"])
    plan = plan_tracking(settings, offered=(), trial=False, output=output, store=output)
    journal = Journal(output / FILE_NAME)
    journal.append("start", format_version=FORMAT_VERSION, run="soak", attempt=1, name="soak", tracking=plan)
    relay = Relay(journal.path, plan, settings)
    steps = range(1, points // len(NAMES) + 1)
    for start in range(0, len(steps), 500):
        chunk = steps[start : start + 500]
        journal.extend(event("metrics", step=n, scope="step", values=dict.fromkeys(NAMES, 1 / n)) for n in chunk)
    journal.append("status", status="finished", message="")
    write_report(output)
    relay.finish(7200)
    if tracker == "mlflow":
        with contextlib.closing(sqlite3.connect(output / "mlflow.db")) as store:
            (arrived,) = store.execute("SELECT count(*) FROM metrics WHERE key NOT LIKE 'system/%'").fetchone()
    else:
        arrived = (output / "count").read_text()
    unit = 1 if sys.platform == "darwin" else 1024
    print(
        arrived, *(resource.getrusage(who).ru_maxrss * unit for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--tracker", choices=["mlflow", "count"], default="mlflow")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.into:
        return deliver(args.points, args.tracker, args.into)
    results = []
    for points in (args.points // 40 * 4, args.points // 4 * 4):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, "--points", str(points), "--tracker", args.tracker, "--into", folder]
            arrived, *peaks = map(int, subprocess.check_output(command).split())
        print(f"{arrived:,} of {points:,} points: courier {peaks[0] / 2**20:.0f} MB, job {peaks[1] / 2**20:.0f} MB")
        if arrived != points:
            return "Not every point arrived once."
        results.append(peaks)
    growth = max(large - small for small, large in zip(*results, strict=True))
    return "Memory grew with the number of points." if growth > MOST_BYTES_A_POINT * args.points else None


if __name__ == "__main__":
    sys.exit(main())
