"""How loading a large CSV scales in time and memory, and whether it trains in a small container.

python benchmarks/large_csv.py                    # 100 MB and 1 GB
python benchmarks/large_csv.py --image wellcar    # and then one epoch of the 1 GB under --memory 2g

The files are made in a temporary folder and deleted afterwards. Linux only: memory is read from /proc.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from speed.generated import write_table
from speed.running import Contender, Running

# A whole job goes on to copy the encoded table into memory, if there is plenty.
LOAD_ONLY = """
import pathlib, sys, wellcar
from wellcar.engine.task import build_task
from wellcar.tasks.tabular.task import TabularTask

train = wellcar.Channel("train", pathlib.Path(sys.argv[1]))
task = build_task(TabularTask, TabularTask.Settings(target="label"), {"train": train}, pathlib.Path.cwd())
task.state = task.prepare(train)
task.datasets()
"""


def load(table, sizes):
    print("| CSV, MB | seconds | peak memory without mapped files, MB |\n|---|---|---|")
    for megabytes in sizes:
        write_table(table, megabytes=megabytes)
        with Running(Contender([sys.executable, "-c", LOAD_ONLY, table]), table.parent) as run:
            run.start().finish(watch=True)
        print(f"| {megabytes:,} | {run.ended - run.started:.1f} | {run.peak_bytes / 1e6:,.0f} |", flush=True)


def docker(folder, image, memory):
    limits = f"--memory {memory} --memory-swap {memory} --network none --user {os.getuid()}:{os.getgid()}".split()
    job = ["--train", "/data/large.csv", "--target", "label", "--epochs", "1", "--output_dir", "/data/output"]
    subprocess.run(["docker", "run", "--rm", *limits, "--volume", f"{folder}:/data", image, *job], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--image")
    parser.add_argument("--memory", default="2g")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="large-csv-") as folder:
        load(Path(folder, "large.csv"), [options.megabytes // 10, options.megabytes])
        if options.image:
            docker(folder, options.image, options.memory)


if __name__ == "__main__":
    main()
