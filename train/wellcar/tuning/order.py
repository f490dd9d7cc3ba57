"""What the driver sends to an actor, and the actor's way in. The driver loads this, so it imports no torch."""

import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    directory: Path
    """The driver's working folder, which relative paths in settings start from."""


def wellcar_trial(config: dict[str, Any]) -> dict[str, Any]:
    """Tune writes each config to disk, and settings may hold secrets. So the config has only a reference."""
    import ray

    order: Order = ray.get(config["order"])
    os.environ.update(order.room.environ)
    switch_off_telemetry()
    result: dict[str, Any] = importlib.import_module("wellcar.tuning.trial").run_trial(order)
    return result
