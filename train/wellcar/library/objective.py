"""A network and a loss function as a Task."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from wellcar.base.errors import UserError
from wellcar.engine import randomness
from wellcar.engine.device import evaluating
from wellcar.engine.nests import map_tensors, tensors_in
from wellcar.engine.task import Callback, Loss, Metric, Task

_MOST_TRIALS = 16


class NetworkTask(Task):
    def __init__(
        self,
        network: nn.Module,
        loss_func: Callable[[Any, Any], torch.Tensor],
        metrics: Metric | Mapping[str, Metric] | Iterable[Metric],
    ) -> None:
        self.loss_func = loss_func
        self._metrics = _named(metrics)
        self._float = next((p.dtype for p in network.parameters() if p.is_floating_point()), torch.get_default_dtype())
        self._types: list[torch.dtype] | None = None
        self.summed = getattr(loss_func, "reduction", None) == "sum"

    def metrics(self) -> Mapping[str, Metric]:
        return self._metrics

    def callbacks(self) -> list[Callback]:
        return [_LossState(self.loss_func)] if isinstance(self.loss_func, nn.Module) else []

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        features, target = batch
        if self._types is None:
            self._types = self._choose_types(model, features)
        output = model(_cast(features, self._types))
        target = map_tensors(target, self._cast_target)
        value = self.loss_func(output, target)
        if self.summed:
            # Reported as a mean, with the gradient of the sum.
            value = value.detach() / len(tensors_in(target)[0]) + (value - value.detach())
        return Loss(value, None, output, target)

    def _cast_target(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == torch.float64:
            return tensor.to(self._float)
        return tensor.long() if tensor.dtype in (torch.int8, torch.int16, torch.int32) else tensor

    def _choose_types(self, model: nn.Module, features: Any) -> list[torch.dtype]:
        """Features get the model's float type, but ids and masks do not. Which are which is found by trying."""
        tensors = tensors_in(features)
        embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
        options: list[tuple[torch.dtype, ...]] = []
        for tensor in tensors:
            own = tensor.dtype if tensor.dtype in (torch.bool, torch.int32) else torch.int64
            if tensor.is_floating_point() or tensor.is_complex():
                options.append((tensor.dtype if tensor.is_complex() else self._float,))
            elif embeds or (own == torch.bool and len(tensors) > 1):
                options.append((own, self._float))
            else:
                options.append((self._float, own))
        trials = [list(types) for types in itertools.islice(itertools.product(*options), _MOST_TRIALS)]
        return (
            trials[0]
            if len(trials) == 1
            else next((types for types in trials if _runs(model, features, types)), trials[0])
        )


class _LossState(Callback):
    """A loss can have parameters of its own, which are no part of the model but are part of a checkpoint."""

    def __init__(self, loss: nn.Module) -> None:
        self.state_dict, self.load_state_dict = loss.state_dict, loss.load_state_dict


def _cast(features: Any, types: list[torch.dtype]) -> Any:
    # A batch may hold more tensors than the first did, as a list of images does.
    remaining = itertools.chain(types, itertools.repeat(types[-1] if types else torch.float32))
    return map_tensors(features, lambda tensor: tensor.to(next(remaining)))


def _runs(model: nn.Module, features: Any, types: list[torch.dtype]) -> bool:
    try:
        with evaluating(model), randomness.aside(0, tensors_in(features)[0].device):
            model(_cast(features, types))
    except (RuntimeError, IndexError, TypeError):
        return False
    finally:
        torch.clear_autocast_cache()  # Or the real pass would reuse weights that were cast without gradients.
    return True


def _named(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    named: dict[str, Metric] = {}
    for metric in [metrics] if callable(metrics) or hasattr(metrics, "compute") else metrics:
        name = str(getattr(metric, "__name__", type(metric).__name__)).lower()
        if name in named or not name.isidentifier() or not (callable(metric) or hasattr(metric, "compute")):
            raise UserError(
                f"Each metric must be a function or a metric object with a name of its own, and {metric!r} is not. "
                'Pass a dict, as in metrics={"accuracy": function}.'
            )
        named[name] = metric
    return named
