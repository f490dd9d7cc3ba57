"""Give a process pretend GPUs, and read what it did with them. `pretend_gpu/pretend` says how they work."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from support.jobs import free_port

FOLDER = Path(__file__).with_name("pretend_gpu")


def pretend(count, log, **variables):
    """The variables for a process, and for those that it starts. They write what they do into the folder `log`."""
    Path(log).mkdir(parents=True, exist_ok=True)
    return {
        "PYTHONPATH": os.pathsep.join([str(FOLDER), str(FOLDER.parents[1])]),
        "PATH": os.pathsep.join([str(FOLDER), os.environ["PATH"]]),
        "PRETEND_GPUS": str(count),
        "PRETEND_GPU_LOG": str(log),
        **{name: str(value) for name, value in variables.items()},
    }


def events(log, kind):
    lines = [line for file in sorted(Path(log).glob("*.jsonl")) for line in file.read_text().splitlines()]
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def run_ranks(program, folder, count=1, **variables):
    """Run Python code as `count` ranks, each on a pretend GPU, as torchrun would. Returns what each printed."""
    # The programs leave their process groups open, and gloo's threads must not meet the interpreter's teardown.
    leave = "\nimport os, sys; sys.stdout.flush(); os._exit(0)\n"
    (folder / "program.py").write_text(textwrap.dedent(program) + leave)
    shared = {**os.environ, **pretend(count, folder / "gpu", **variables), "WORLD_SIZE": str(count)}
    shared |= {"LOCAL_WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    logs, ranks = [folder / f"rank-{rank}.log" for rank in range(count)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                env = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.append(
                    subprocess.Popen([sys.executable, "program.py"], cwd=folder, env=env, stdout=file, stderr=file)
                )
        assert [rank.wait() for rank in ranks] == [0] * count, "\n".join(log.read_text() for log in logs)
    finally:
        for rank in ranks:
            rank.kill()
    return [log.read_text() for log in logs]


def waits_in_steps(log):
    """The file and function of each wait that comes back with step after step, not only with a start or an epoch."""
    passes = {}
    for wait in events(log, "wait"):
        place = "/".join(Path(wait["file"]).parts[-2:])
        passes.setdefault((place, wait["function"], wait["line"]), set()).add(wait["passes"])
    # A save, or new best weights, waits to check the weights, compare them between ranks, and digest the frozen ones.
    saves = set().union(*(seen for key, seen in passes.items() if key[1] == "check_sound"))
    passes = {key: seen - saves if key[1] in ("digests", "checksums") else seen for key, seen in passes.items()}
    # The meter reads the waiting losses by the clock, twice a second.
    return {key[:2] for key, seen in passes.items() if len(seen) > 6} - {("engine/meter.py", "settle")}
