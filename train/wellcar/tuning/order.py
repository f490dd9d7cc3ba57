"""What the driver sends to an actor, and the actor's way in. The driver loads this, so it imports no torch."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wellcar.job.imports import import_quickly
from wellcar.job.job import Job
from wellcar.job.telemetry import switch_off_telemetry

LOG = "log.txt"
STALL_FILE = "stall.txt"
STOP_FILE = "stop"


@dataclass(frozen=True)
class Room:
    """What each trial gets of the cluster."""

    slots: int
    cpus: int
    gpus: float
    environ: Mapping[str, str]


@dataclass(frozen=True)
class Order:
    job: Job
    params: dict[str, Any]
    room: Room
    import_path: Sequence[str]
    directory: Path
    """The driver's working folder, which relative paths in settings start from."""


def wellcar_trial(config: dict[str, Any]) -> dict[str, Any]:
    """Tune writes each config to disk, and settings may hold secrets. So the config has only a reference."""
    import ray

    order: Order = ray.get(config["order"])
    os.environ.update(order.room.environ)
    switch_off_telemetry()
    put_first(order.import_path)
    if "wellcar.tuning.trial" not in sys.modules:
        import_quickly("torch._dynamo", "wellcar.tuning.trial")
    result: dict[str, Any] = sys.modules["wellcar.tuning.trial"].run_trial(order)
    return result


def put_first(import_path: Sequence[str]) -> None:
    sys.path[:0] = [folder for folder in import_path if folder not in sys.path]
