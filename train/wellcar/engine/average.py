"""A moving average of the weights, which is what a job with `ema_decay` evaluates and saves."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from wellcar.engine.checkpoint.dealing import Dealer
from wellcar.engine.checkpoint.shard import own_part

# Other buffers are masks, counters, caches or unit vectors, whose average would be none of these.
_STATISTICS = ("running_mean", "running_var")


class Average:
    """After step t, the weights of step s count in proportion to decay ** (t - s), and the starting ones not at all.

    It holds each parameter that has been trained, and the statistics of norm layers. Under FSDP, a rank has its rows.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._model, self._decay = model, decay
        self._means: dict[str, torch.Tensor] = {}
        self._steps = 0
        self._in_model = False

    def begin(self) -> None:
        """Take the memory before the first step, which can still be split if it then does not fit."""
        if not self._steps:
            self._pairs(adding=True)

    def update(self) -> None:
        self._steps += 1
        share = (1 - self._decay) / (1 - self._decay**self._steps)
        means, weights = [], []
        for mean, weight in self._pairs(adding=True):
            if mean.dtype == weight.dtype:
                means.append(mean)
                weights.append(weight)
            else:
                mean.lerp_(weight.to(mean.dtype), share)
        if means:
            get_ema_multi_avg_fn(1 - share)(means, weights, None)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Values change places, since a CUDA graph and an optimizer know a weight by its address."""
        if self._in_model:
            yield
            return
        with contextlib.ExitStack() as undo:
            for mean, weight in self._pairs():
                if mean.dtype == weight.dtype:
                    _swap(mean, weight)
                    undo.callback(_swap, mean, weight)
                else:
                    undo.callback(weight.copy_, weight.clone())
                    weight.copy_(mean)
            self._in_model = True
            undo.callback(setattr, self, "_in_model", False)
            yield

    def put_in_model(self) -> None:
        """For good, when training is over."""
        for mean, weight in self._pairs():
            weight.copy_(mean)
        self._in_model = True

    def leave_model_alone(self) -> None:
        """The model has been given an earlier average, as its best weights."""
        self._in_model = True

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "weights": self._means}

    def load(self, saved: Mapping[str, Any] | None, dealer: Dealer) -> None:
        """Only rank 0 has what was `saved`. Every rank must call this, after the model has been loaded."""
        outline = dealer.outline(saved) or {"steps": 0, "weights": {}}
        self._steps, self._means, self._in_model = outline["steps"], {}, False
        for name, weight in self._candidates():
            if name in outline["weights"]:
                self._means[name] = _new_mean(weight).copy_(dealer.deal(outline["weights"][name], weight))

    def _pairs(self, adding: bool = False) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """This rank's part of each mean and its weight. A callback may unfreeze or replace a layer at any step."""
        pairs = []
        for name, weight in self._candidates():
            mean = self._means.get(name)
            if mean is None or mean.shape != weight.shape:
                if not (adding and _changes(weight)):
                    continue
                mean = self._means[name] = _new_mean(weight)
            pairs.append((own_part(mean), own_part(weight)))
        return pairs

    def _candidates(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A tied weight comes once."""
        yield from self._model.named_parameters()
        yield from (item for item in self._model.named_buffers() if item[0].rpartition(".")[2] in _STATISTICS)


def _changes(weight: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(weight):
        return False
    if not isinstance(weight, nn.Parameter):
        return weight.is_floating_point()
    # A GAN's step may leave one network frozen from its other half.
    return weight.requires_grad or weight.grad is not None


def _new_mean(weight: torch.Tensor) -> torch.Tensor:
    """In bf16, a thousandth of a difference would round to nothing."""
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def _swap(one: torch.Tensor, other: torch.Tensor) -> None:
    held = one.clone()
    one.copy_(other)
    other.copy_(held)
