"""The schedule of the learning rate: a factor on each group's own rate, which a user's scheduler may change."""

import functools
import math
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.engine.optimizers import param_groups
from wellcar.settings.schema import Settings


@dataclass
class _Rate:
    group: dict[str, Any]
    peak: Any
    """Before the factor: a number, or the user's tensor."""
    written: Any = None
    """What the group was given, or None while it has the peak."""


class Schedule:
    """The factor follows from the step and the total alone, so a job that resumes with more epochs is reshaped.

    A group keeps the product between steps, where callbacks read it. Once the user is known to set rates, it has the
    product only from `hold` to `release`: some schedulers multiply the rate that they find, and others replace it.
    """

    def __init__(self, optimizers: Mapping[str, torch.optim.Optimizer], settings: Settings, total: int | None) -> None:
        self._optimizers, self._shape = optimizers, settings.schedule
        self.active = settings.schedule != "constant" or settings.warmup > 0
        if total is None and (settings.schedule != "constant" or 0 < settings.warmup < 1):
            raise UserError(
                "This schedule needs the number of steps, and the training data has no length. "
                "Set max_steps, or use schedule constant with a warmup in steps."
            )
        self._total = total or 0
        self._warmup = math.ceil(settings.warmup * self._total if settings.warmup < 1 else settings.warmup)
        self._rates = [_Rate(group, float(group["lr"])) for group in param_groups(optimizers)]
        self._factor = 1.0
        self._user_sets_rates = False
        self._resumed = False
        self._has_own_step = False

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
            if self._has_own_step:
                self.release()

    def scale(self, factor: float) -> None:
        self._factor = factor
        self._notice_changes()
        for rate in self._rates:
            # Reading a tensor on a GPU would wait for it.
            peak = float(rate.peak) if getattr(rate.peak, "is_cpu", True) else rate.peak
            rate.group["lr"] = rate.written = peak * factor

    def hold(self) -> None:
        """Put the last factor back after a `release`."""
        if self.active:
            self.scale(self._factor)

    def release(self) -> None:
        """Before code that may set rates."""
        if self._user_sets_rates:
            self._notice_changes()
            for rate in self._rates:
                rate.group["lr"], rate.written = rate.peak, None

    def follow_own_steps(self) -> None:
        """A task's `train_step` may set rates between its optimizers' steps."""
        self._has_own_step = self.active
        for optimizer in self._optimizers.values() if self.active else ():
            self._hold_in_step(optimizer)

    def expect_changes(self) -> None:
        """The user has a scheduler. A resumed job goes on as it was, or its rates would depend on when it stopped."""
        if self.active and not self._resumed:
            self._user_sets_rates = True
            self.release()

    def rescale(self, group: dict[str, Any], old: float, new: float) -> None:
        """Go on as if the group had begun with the rate `new`, and not with `old`."""
        for name in group.keys() & {"lr", "initial_lr"}:
            group[name] = group[name] / old * new
        for rate in self._rates:
            if rate.group is group:
                rate.peak = rate.peak / old * new if self._resumed else rate.peak
                rate.written = rate.written and rate.written / old * new

    def state_dict(self) -> dict[str, Any] | None:
        """It takes no notice of a change, so that a save has no effect on the run."""
        if not self.active:
            return None
        known = map(self._rate_of, param_groups(self._optimizers))
        rates = [rate and {"peak": rate.peak, "written": rate.written} for rate in known]
        return {"rates": rates, "user_sets_rates": self._user_sets_rates}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """After the optimizers have been loaded. Without a `state`, the peaks stay as they are."""
        groups = param_groups(self._optimizers)
        if state:
            pairs = zip(groups, state["rates"], strict=True)
            self._rates = [_Rate(group, rate["peak"], rate["written"]) for group, rate in pairs if rate]
        else:
            self._rates = [_Rate(group, old.peak, group["lr"]) for group, old in zip(groups, self._rates, strict=False)]
        self._user_sets_rates = bool(self.active and state and state["user_sets_rates"])
        self._resumed = state is not None

    def _hold_in_step(self, optimizer: torch.optim.Optimizer) -> None:
        plain = optimizer.step

        @functools.wraps(plain)
        def step(_: object, *arguments: Any, **options: Any) -> Any:
            self.hold()
            result = plain(*arguments, **options)
            self.release()
            return result

        # A method, since torch's schedulers wrap it in turn.
        optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]

    def _notice_changes(self) -> None:
        groups = param_groups(self._optimizers)
        if list(map(id, groups)) != [id(rate.group) for rate in self._rates]:
            self._rates = [self._rate_of(group) or self._new_rate(group) for group in groups]
        for rate, group in zip(self._rates, groups, strict=True):
            rate.group, found = group, group["lr"]
            if rate.written is None:
                self._user_sets_rates = self._user_sets_rates or float(found) != rate.peak
                rate.peak = found if self._user_sets_rates else rate.peak
            elif found is not rate.written and found != rate.written:
                rate.peak, rate.written = _peak_meant(rate, found), None
                self._user_sets_rates = True

    def _rate_of(self, group: dict[str, Any]) -> _Rate | None:
        """An optimizer's `load_state_dict` makes new groups, but keeps their lists of parameters."""
        return next((rate for rate in self._rates if rate.group["params"] is group["params"]), None)

    def _new_rate(self, group: dict[str, Any]) -> _Rate:
        """A rate that was copied from another group has the factor in it already."""
        found = float(group["lr"])
        twin = next((rate for rate in self._rates if rate.written == found), None)
        if not twin and self._factor != 1 and any(rate.written for rate in self._rates):
            console.warn(
                f"The schedule multiplies a new group's learning rate, {found:.3g}. If your code took that from "
                f"another group's, it has the factor of {self._factor:.3g} in it already: give a number instead."
            )
        return _Rate(group, twin.peak, group["lr"]) if twin else _Rate(group, found)


def _peak_meant(rate: _Rate, found: Any) -> Any:
    """The user has changed a rate that had the factor in it, and may have scaled it or have given a new peak."""
    if rate.written == rate.peak or not (rate.written and found > 0):
        return found
    scaled = rate.peak * (found / rate.written)
    peak = min(scaled, found, key=lambda value: abs(math.log(value / rate.peak)))
    console.warn(
        f"Your code set a learning rate of {found:.3g} where the schedule had {rate.written:.3g} of {rate.peak:.3g}. "
        f"The schedule now multiplies {peak:.3g}. From here on, callbacks see and set rates before the schedule. "
        "To have that from the start, use a torch scheduler, or leave out warmup and schedule."
    )
    return peak
