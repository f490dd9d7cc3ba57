"""Steps' losses wait on the device, and cross to the host together now and then."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from wellcar.base.errors import Diverged
from wellcar.engine.optimizers import with_name
from wellcar.engine.step import Count
from wellcar.journal.events import Event
from wellcar.journal.writer import event

_FLUSH_SECONDS = 0.5
_HYPERPARAMETERS = ("lr", "weight_decay", "momentum", "dampening", "eps", "alpha", "rho", "lr_decay")


class _Waiting(NamedTuple):
    step: int
    loss: torch.Tensor
    covers: Count
    point: Event | None
    readings: dict[str, torch.Tensor]
    named: Mapping[str, tuple[torch.Tensor, torch.Tensor]]

    def numbers(self) -> list[Count]:
        return [self.loss, self.covers, *self.readings.values(), *(one for pair in self.named.values() for one in pair)]


class Meter:
    def __init__(self, optimizers: Mapping[str, torch.optim.Optimizer], log_every: int) -> None:
        self._optimizers, self._log_every = optimizers, log_every
        self._pending: list[_Waiting] = []
        self._points: list[Event] = []
        self._logged: dict[str, float] = {}
        self._flushed = time.monotonic()
        self._fault: Diverged | None = None
        self.latest: dict[str, float] = {}
        """Of the last step that was settled, whether or not it is logged."""
        self.reset()

    def reset(self) -> None:
        self.sums = dict.fromkeys(("weighted", "count", "total", "samples", "tokens"), 0.0)
        self.seconds = dict.fromkeys(("data", "compute", "evaluation", "checkpoint"), 0.0)
        self._named: dict[str, list[float]] = {}
        """The weighted sum and the count of each further loss of a task's own step."""

    def add(
        self,
        step: int,
        loss: torch.Tensor,
        count: Count,
        samples: int,
        tokens: int = 0,
        readings: Callable[[], dict[str, torch.Tensor]] = dict,
        named: Mapping[str, tuple[torch.Tensor, torch.Tensor]] | None = None,
    ) -> None:
        """`readings` gives further values, and is called only for a step that is logged."""
        point = None
        if step % self._log_every == 0 or step == 1:
            point = event("metrics", step=step, scope="step", values={"step": step, **self._hyperparameters()})
        self._pending.append(_Waiting(step, loss, count, point, readings() if point else {}, named or {}))
        self.sums["samples"] += samples
        self.sums["tokens"] += tokens

    def due(self, now: float) -> bool:
        return now - self._flushed > _FLUSH_SECONDS

    def flush(self) -> list[Event]:
        """The points that have not been handed out yet."""
        self.settle()
        points, self._points, self._flushed = self._points, [], time.monotonic()
        return points

    def abandon(self) -> list[Event]:
        """Forget a fault and the steps after it. Returns the points before it that have not been handed out."""
        self._pending, self._fault = [], None
        return self.flush()

    def settle(self) -> None:
        """Add the waiting steps to the epoch's sums: one by one, so that the sums do not depend on when.

        Once a loss is not finite, every call raises. Ranks that call it after the same step therefore all do.
        """
        if self._fault:
            raise self._fault
        pending, self._pending = self._pending, []
        tensors = [item for waiting in pending for item in waiting.numbers() if isinstance(item, torch.Tensor)]
        if not tensors:
            return
        values = iter(torch.stack([tensor.to(tensors[0].device, torch.float32) for tensor in tensors]).tolist())
        for step, _, given, point, readings, named in pending:
            loss = next(values)
            count = next(values) if isinstance(given, torch.Tensor) else float(given)
            read = {name: next(values) for name in readings}
            for name in named:
                mean, covers = next(values), next(values)
                if covers:
                    total, covered = self._named.get(name, (0.0, 0.0))
                    self._named[name] = [total + mean * covers, covered + covers]
                    read[f"batch_{name}"] = mean
            if not count:
                continue
            if not math.isfinite(loss):
                became = "NaN" if math.isnan(loss) else "infinite"
                self._fault = Diverged(f"The loss became {became} at step {step}.", step)
                raise self._fault
            self.sums["weighted"] += loss * count
            self.sums["count"] += count
            self.sums["total"] += loss
            self.latest = {"step": step, "batch_loss": loss}
            if point:
                # A step that fp16 skips has no finite norm.
                point["values"] |= {"batch_loss": loss} | {key: one for key, one in read.items() if math.isfinite(one)}
                self._points.append(point)

    @property
    def loss(self) -> float:
        return self.sums["weighted"] / self.sums["count"] if self.sums["count"] else math.nan

    @property
    def token_rate(self) -> float | None:
        return self._rate("tokens") if self.sums["tokens"] > 0 else None

    def epoch_metrics(self) -> dict[str, float]:
        return {
            "loss": self.loss,
            **{name: total / count for name, (total, count) in self._named.items()},
            "total_loss": self.sums["total"],
            "secs_time_per_epoch": sum(self.seconds.values()),
            "samples_per_sec": self._rate("samples"),
            **({"tokens_per_sec": self.token_rate} if self.token_rate else {}),
        }

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return {"sums": self.sums, "seconds": self.seconds, "named": self._named}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # If the checkpoint did not count tokens, the rest of this epoch's would give a wrong rate.
        uncounted = {"tokens": math.nan if state["sums"]["samples"] else 0.0}
        self.sums, self.seconds = uncounted | state["sums"], dict(state["seconds"])
        self._named = dict(state.get("named", {}))

    def _rate(self, name: str) -> float:
        return self.sums[name] / max(self.seconds["data"] + self.seconds["compute"], 1e-9)

    def _hyperparameters(self) -> dict[str, float]:
        """Each group's learning rate, and its other numbers when they have changed."""
        found = {}
        groups = ((owner, *each) for owner, one in self._optimizers.items() for each in enumerate(one.param_groups))
        for owner, index, group in groups:
            numbers = {name: group[name] for name in _HYPERPARAMETERS if name in group}
            numbers.update(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
            for key, value in numbers.items():
                name = with_name(key, owner) + (f"_group{index}" if index else "")
                if isinstance(value, int | float) and (key == "lr" or self._logged.get(name) != value):
                    found[name] = self._logged[name] = value
        return found
