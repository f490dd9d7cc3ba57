"""What one AzureML run can hold, whichever client writes to it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from wellcar.tracking.tracker import Point, fitted

POINTS = 250
METRIC_NAMES = 50
ROWS = 1_000_000
PARAMS = 200
PROPERTIES = 50
TAGS = 50
LONGEST_KEY = 100
LONGEST_VALUE = 500
STATUS_TAGS = ("wellcar.status", "wellcar.message")

_LOSSES = ("loss", "val_loss", "test_loss", "batch_loss", "total_loss")


class Quota:
    """Deals out a limited number of names: first come, first served, with places kept for those that matter most."""

    def __init__(self, what: str, size: int, used: Iterable[str], warn: Callable[[str], None]) -> None:
        self.what, self.size, self.used, self.warn = what, size, set(used), warn
        self.reserved: set[str] = set()

    def admit(self, name: str) -> bool:
        if name not in self.used and len(self.used if name in self.reserved else self.used | self.reserved) < self.size:
            self.used.add(name)
        if name not in self.used:
            self.warn(f"A run holds {self.size} {self.what}, so some are left out. The journal has them all.")
        return name in self.used


class Limits:
    def __init__(
        self,
        metrics: Iterable[str],
        params: Quota,
        tags: Iterable[str],
        metric_name: Callable[[str], str],
        warn: Callable[[str], None],
    ) -> None:
        self._metric_name = metric_name
        self._metrics = Quota("metric names", METRIC_NAMES, metrics, warn)
        self._params = params
        self._params.reserved.update(("epochs", "model_class"))
        self._tags = Quota("tags", TAGS, tags, warn)
        self._tags.reserved.update(STATUS_TAGS)
        self.monitor("not known yet")

    def monitor(self, name: str | None) -> None:
        if name:
            kept = (*_LOSSES, "secs_time_per_epoch", name, f"test_{name.removeprefix('val_')}")
            self._metrics.reserved = set(map(self._metric_name, kept))

    def points(self, points: Sequence[Point]) -> list[Point]:
        names = sorted(dict.fromkeys(point.name for point in points), key=lambda name: "loss" not in name.lower())
        admitted = set(filter(self._metrics.admit, names))
        return [point for point in points if point.name in admitted]

    def params(self, params: Mapping[str, Any]) -> dict[str, str]:
        return _admitted(params, self._params)

    def tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        return _admitted(tags, self._tags)


def _admitted(values: Mapping[str, Any], quota: Quota) -> dict[str, str]:
    return {name: value for name, value in fitted(values, LONGEST_VALUE, LONGEST_KEY).items() if quota.admit(name)}


def is_kept_by_platform(path: Path, run_id: str) -> bool:
    """AzureML itself uploads a job's ./outputs to the job's run."""
    return os.environ.get("AZUREML_RUN_ID") == run_id and path.is_relative_to(Path("outputs").resolve())


def is_sweep(run_id: str, run_type: object = None) -> bool:
    """A sweep charts its trials itself. Their points would only mix on its own run."""
    return run_id.startswith("HD_") or str(run_type).lower() in ("hyperdrive", "sweep")


def held_by_both(parent: Mapping[str, int], child: Mapping[str, int]) -> dict[str, int]:
    """A parent's later steps may come from a sibling, so each is capped at the child's own last step."""
    return {name: min(step, child[name]) for name, step in parent.items() if name in child}
