"""The schedule of the learning rate."""

import math
from collections.abc import Mapping

import torch

from wellcar.base.errors import UserError
from wellcar.engine.optimizers import param_groups
from wellcar.settings.schema import Settings


class Schedule:
    """The rate follows from the step and the total alone, so a job that resumes with more epochs is reshaped."""

    def __init__(self, optimizers: Mapping[str, torch.optim.Optimizer], settings: Settings, total: int | None) -> None:
        self._optimizers, self._shape = optimizers, settings.schedule
        self.active = settings.schedule != "constant" or settings.warmup > 0
        if total is None and (settings.schedule != "constant" or 0 < settings.warmup < 1):
            raise UserError("This schedule needs the number of steps, and the loader has no length. Set max_steps.")
        self._total = total or 0
        self._warmup = math.ceil(settings.warmup * self._total if settings.warmup < 1 else settings.warmup)
        self.peaks = [float(group["lr"]) for group in param_groups(optimizers)]

    def factor(self, step: int) -> float:
        """For the step that follows `step` finished ones. It is never zero, which would waste the step."""
        if step < self._warmup:
            return (step + 1) / self._warmup
        if self._shape == "constant":
            return 1.0
        done = (step - self._warmup) / max(1, self._total - self._warmup)
        return 1 - done if self._shape == "linear" else (1 + math.cos(math.pi * done)) / 2

    def apply(self, step: int) -> None:
        if self.active:
            self.scale(self.factor(step))

    def release(self) -> None:
        """After a step has been metered, and before the callbacks."""

    def scale(self, factor: float) -> None:
        for group, peak in zip(param_groups(self._optimizers), self.peaks, strict=False):
            group["lr"] = peak * factor
