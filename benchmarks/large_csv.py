"""How loading a large CSV scales in time and memory, and whether it trains in a small container.

python benchmarks/large_csv.py                    # 100 MB and 1 GB, against pyarrow.csv.read_csv
python benchmarks/large_csv.py --image wellcar    # and then one epoch of the 1 GB under --memory 2g

The files are made in a temporary folder and deleted afterwards. Linux only: memory is read from /proc.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

ROWS_AT_A_TIME = 50_000
# A whole job goes on to copy the encoded table into memory, if there is plenty.
LOAD_ONLY = """
import pathlib, sys, tempfile, wellcar
from wellcar.engine.task import build_task
from wellcar.tasks.tabular.task import TabularTask

with tempfile.TemporaryDirectory() as scratch:
    train = wellcar.Channel("train", pathlib.Path(sys.argv[1]))
    task = build_task(TabularTask, TabularTask.Settings(target="label"), {"train": train}, pathlib.Path(scratch))
    task.state = task.prepare(train)
    task.datasets()
"""


def generate(path, megabytes):
    """20 numbers, some with gaps; 4 categories, of 5 to 5,000 values; and a label that depends on both kinds."""
    random = np.random.default_rng(0)
    words = [
        pa.array([f"{letter}{index}" for index in range(size)])
        for letter, size in {"a": 5, "b": 50, "c": 500, "d": 5000}.items()
    ]
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            numbers = random.normal(size=(20, ROWS_AT_A_TIME)).round(5)
            codes = [random.integers(len(values), size=ROWS_AT_A_TIME) for values in words]
            signal = (
                numbers[0] * numbers[1]
                + np.sin(2 * numbers[2])
                + (codes[0] == 0)
                + random.normal(size=ROWS_AT_A_TIME) / 2
            )
            gaps = random.random(ROWS_AT_A_TIME) < 0.02
            columns = {
                f"x{index}": pa.array(row, mask=gaps if index > 17 else None) for index, row in enumerate(numbers)
            }
            columns |= {f"c{index}": values.take(codes[index]) for index, values in enumerate(words)}
            columns["label"] = pa.array(np.where(signal > 0.2, "yes", "no"))
            options = pyarrow.csv.WriteOptions(include_header=not file.tell(), quoting_style="none")
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def measure(command):
    """Wall seconds, and the peaks in MB of the largest process: of its own memory, and with mapped files too."""
    import psutil

    start, own, resident = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            try:
                for member in (process, *process.children(recursive=True)):
                    memory = member.memory_info()
                    own, resident = max(own, memory.rss - memory.shared), max(resident, memory.rss)
            except psutil.NoSuchProcess:
                pass
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, own / 1e6, resident / 1e6


def load(folder, sizes):
    print("| CSV, MB | program | seconds | peak own memory, MB | with mapped files, MB |\n|---|---|---|---|---|")
    for megabytes in sizes:
        generate(path := folder / "large.csv", megabytes)
        train = f"--target label --max_steps 1 --trackers none --train {path} --output_dir {folder / str(megabytes)}"
        commands = {
            "pyarrow.csv.read_csv": ["-c", "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])", path],
            "wellcar, loading": ["-c", LOAD_ONLY, path],
            "wellcar, a job of one step": ["-m", "wellcar", "train", *train.split()],
        }
        for name, arguments in commands.items():
            seconds, own, resident = measure([sys.executable, *arguments])
            print(f"| {megabytes:,} | {name} | {seconds:.1f} | {own:,.0f} | {resident:,.0f} |", flush=True)


def docker(folder, image, memory):
    limits = [
        "--memory",
        memory,
        "--memory-swap",
        memory,
        "--network",
        "none",
        "--user",
        f"{os.getuid()}:{os.getgid()}",
    ]
    job = ["--train", "/data/large.csv", "--target", "label", "--epochs", "1", "--output_dir", "/data/output"]
    subprocess.run(["docker", "run", "--rm", *limits, "--volume", f"{folder}:/data", image, *job], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--image")
    parser.add_argument("--memory", default="2g")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="large-csv-") as folder:
        load(Path(folder), [options.megabytes // 10, options.megabytes])
        if options.image:
            docker(Path(folder), options.image, options.memory)


if __name__ == "__main__":
    main()
