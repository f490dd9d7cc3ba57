"""Kill a rank every five minutes, and measure how much of the wall clock is useful work.

    python benchmarks/recovery [--kills 3] [--period 300] [wellcar] [torchrun]

Each contender trains on two ranks, for one period for each kill. The kills come in the middle of the periods, so
torchrun's script, which saves at their ends, loses what it would on average. Useful work is the time from the forward
pass to the end of the optimizer's step, in the steps that were kept. The wall clock runs from the command to its exit.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from workload import BATCH_SIZE

from wellcar.report.account import account
from wellcar.report.summary import summarise

HERE = Path(__file__).parent
LEAST_USEFUL, MOST_SECONDS = 0.95, 10


class Step(NamedTuple):
    number: float
    began: float
    ended: float
    pid: float


def steps(folder: Path, rank: int) -> list[Step]:
    return [Step(*map(float, line.split())) for line in (folder / f"steps-{rank}.txt").read_text().splitlines()]


def command(name: str, began: float, period: float) -> list[object]:
    if name == "torchrun":
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        return [*launcher, "--max-restarts=1000", HERE / "with_torchrun.py", began, period]
    job = [f"--task={HERE}/with_wellcar.py:Job", f"--train={HERE}/workload.py", f"--batch_size={BATCH_SIZE}"]
    return ["wellcar", *job, "--processes=2", "--device=cpu", "--epochs=1000000", "--output_dir=out"]


def measure(name: str, folder: Path, kills: int, period: float) -> tuple[float, list[float]]:
    """The useful share, and the seconds from each kill to the end of the next step."""
    began, killed = time.time(), []
    words = [sys.executable, "-m", *map(str, command(name, began, period))]
    environ = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(words, stdout=log, stderr=log, cwd=folder, env=environ) as job,
    ):
        try:
            for index in range(kills):
                time.sleep(began + (index + 0.5) * period - time.time())
                if job.poll() is None:
                    os.kill(int(steps(folder, (index + 1) % 2)[-1].pid), signal.SIGKILL)
                    killed.append(time.time())
            time.sleep(began + kills * period - time.time())
            if job.poll() is not None:
                sys.exit(f"{name} ended by itself:\n{(folder / 'log').read_text()[-4000:]}")
        finally:
            job.terminate()
    wall, taken = time.time() - began, steps(folder, 0)
    kept = {step.number: step.ended - step.began for step in taken if step.number <= taken[-1].number}
    waits = []
    for moment in killed:
        earlier = {step.pid for step in taken if step.began < moment}
        waits.append(next(step.ended for step in taken if step.pid not in earlier) - moment)
    if name == "wellcar":
        shares = account(summarise(folder / "out"))
        print("The report has", ", ".join(f"{share} {seconds:.1f} s" for share, seconds in shares.items()), end=". ")
        print(f"That is {sum(shares.values()) / wall:.4f} of the {wall:.1f} s from the command to its exit.")
    return sum(kept.values()) / wall, waits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("contenders", nargs="*", default=["wellcar", "torchrun"])
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--period", type=float, default=300)
    options, met = parser.parse_args(), True
    for name in options.contenders:
        with tempfile.TemporaryDirectory() as folder:
            useful, waits = measure(name, Path(folder), options.kills, options.period)
        print(f"{name}: useful work {useful:.3f}; training again after {', '.join(f'{s:.1f}' for s in waits)} s")
        met &= name != "wellcar" or (useful >= LEAST_USEFUL and max(waits) <= MOST_SECONDS)
    print(f"At least {LEAST_USEFUL}, and within {MOST_SECONDS} s: {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
