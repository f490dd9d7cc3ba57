"""Measure wellcar against hand-written loops, other trainers and its own targets. docs/speed.md has the method.

make benchmark [ARGS="cnn start --rounds 3"]

Tables go to stdout and progress to stderr. The exit code is 1 if a target is missed. Linux only.
"""

import argparse
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import joined
import paces
import waits
from bench import Bench
from wellcar.base.processes import switch_off_telemetry

MEASURES = {
    measure.__name__: measure
    for measure in (
        *(paces.mlp, paces.outage, paces.library, paces.shards, paces.cnn, paces.minilm),
        *(waits.start, waits.end, waits.answers, waits.checkpoint, waits.large_csv),
        *(joined.script_pace, joined.script_start),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", help=f"default: all of {', '.join(MEASURES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="a factor on steps and sizes; 0.05 only tries it out")
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="its IDX files")
    parser.add_argument("--peers", default=".venv/peers/bin/python", help="a Python that has the other trainers")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"there is no measure {min(unknown)!r}. Choose from {', '.join(MEASURES)}")
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    chosen = options.measures or list(MEASURES)
    if {"mlp", "outage", "library", "shards", "cnn"} & set(chosen) and not (
        options.fashion / "train-images-idx3-ubyte.gz"
    ).exists():
        parser.error(
            f"Fashion-MNIST is not in {options.fashion}. Install Debian's dataset-fashion-mnist, or give --fashion"
        )
    # The jobs are to find no tracker, thread count or cache setting but the ones given here.
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_", "OMP_", "PYTHONDONTWRITE"))]:
        del os.environ[name]
    switch_off_telemetry()
    # Or contenders would stay suspended.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.update(SPEED_FASHION=str(options.fashion.resolve()), GLOO_SOCKET_IFNAME="lo")
    # sagemaker-mlflow warns on every request to another server.
    logging.getLogger("mlflow.tracking.request_header.registry").disabled = True
    with tempfile.TemporaryDirectory(prefix="wellcar-speed-") as work:
        bench = Bench(
            Path(work), options.fashion.resolve(), os.path.abspath(options.peers), options.rounds, options.scale
        )
        verdicts = [verdict for name in chosen for verdict in MEASURES[name](bench)]
    print("| measure | median (range) | target | |\n|---|---|---|---|", *(item.row() for item in verdicts), sep="\n")
    return 0 if all(verdict.met for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
