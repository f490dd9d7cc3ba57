"""What the driver sends to an actor, and the actor's way in. The driver loads this, so it imports no torch."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wellcar.base.processes import import_quickly, switch_off_telemetry
from wellcar.job.job import Job

LOG = "log.txt"
STALL_FILE = "stall.txt"
STOP_FILE = "stop"


@dataclass(frozen=True)
class Resources:
    """What each trial gets of the cluster."""

    slots: int
    cpus: int
    gpus: float
    environ: Mapping[str, str]


@dataclass(frozen=True)
class TrialSpec:
    job: Job
    params: dict[str, Any]
    room: Resources
    import_path: Sequence[str]
    directory: Path
    """The driver's working folder, which relative paths in settings start from."""


def wellcar_trial(config: dict[str, Any]) -> dict[str, Any]:
    """Tune writes each config to disk, and settings may hold secrets. So the config has only a reference."""
    import ray

    order: TrialSpec = ray.get(config["order"])
    os.environ.update(order.room.environ)
    switch_off_telemetry()
    put_first(order.import_path)
    if "wellcar.worker.trial" not in sys.modules:
        import_quickly("torch._dynamo", "wellcar.worker.trial")
    result: dict[str, Any] = sys.modules["wellcar.worker.trial"].run_trial(order)
    return result


def put_first(import_path: Sequence[str]) -> None:
    sys.path[:0] = [folder for folder in import_path if folder not in sys.path]
