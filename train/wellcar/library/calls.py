"""Call a user's network and loss function on a batch, with its tensors in the types that they need."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.engine import randomness
from wellcar.engine.device import evaluating
from wellcar.engine.nests import map_tensors, tensors_in
from wellcar.engine.task import Loss
from wellcar.library.routes import Route, find_routes, is_torch_loss, layout_of

_MOST_TRIALS = 16


class Call(NamedTuple):
    features: Any
    spread: str
    targets: Any
    """What the loss function is given after the output, as a sequence or by name."""

    def run(self, model: nn.Module) -> Any:
        if not self.spread:
            return model(self.features)
        return model(*self.features) if self.spread == "*" else model(**self.features)

    @property
    def target(self) -> Any:
        """What metrics are given."""
        return next(iter(self.targets.values() if type(self.targets) is dict else self.targets), None)


class Caller:
    def __init__(self, network: nn.Module, loss_func: Callable[..., Any] | None) -> None:
        self.loss_func, self.by_torch = loss_func, is_torch_loss(loss_func)
        self._float = next((p.dtype for p in network.parameters() if p.is_floating_point()), torch.get_default_dtype())
        self._routes: dict[Any, tuple[Route, list[torch.dtype]]] = {}

    def prepare(self, model: nn.Module, batch: Any) -> Call:
        layout = layout_of(batch)
        if layout not in self._routes:
            self._routes[layout] = self._choose(model, batch)
        return self._call(batch, *self._routes[layout])

    def score(self, output: Any, call: Call) -> tuple[Loss, bool]:
        """Also says whether the user's code made the Loss, and so has said what it is a mean over."""
        if self.loss_func is None:
            value, output = _own_loss(output)
        else:
            output, targets = self.scored(output), call.targets
            value = self.loss_func(output, **targets) if type(targets) is dict else self.loss_func(output, *targets)
        if not isinstance(value, Loss):
            return Loss(value, None, output, call.target), False
        return (value if value.output is not None else value._replace(output=output, target=call.target)), True

    def scored(self, output: Any) -> Any:
        """torch's losses take a tensor, and Hugging Face's models return an object that holds it."""
        return _field(output, "logits", output) if self.by_torch and not isinstance(output, torch.Tensor) else output

    def _call(self, batch: Any, route: Route, types: list[torch.dtype]) -> Call:
        features = _cast(route.features(batch), types)
        if route.targets is None:
            return Call(features, route.spread, (features,))
        targets = route.targets(batch)
        if route.is_pair and isinstance(targets[0], torch.Tensor):  # The usual batch is spared the walk.
            return Call(features, route.spread, (self._cast_target(targets[0]),))
        return Call(features, route.spread, map_tensors(targets, self._cast_target))

    def _cast_target(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == torch.float64:
            return tensor.to(self._float)
        return tensor.long() if tensor.dtype in (torch.int8, torch.int16, torch.int32) else tensor

    def _choose(self, model: nn.Module, batch: Any) -> tuple[Route, list[torch.dtype]]:
        """Features get the model's float type, but ids and masks do not. Which are which is found by trying."""
        trials = [
            (route, list(types))
            for route in find_routes(batch, model, self.loss_func)
            for types in itertools.islice(itertools.product(*self._options(model, batch, route)), _MOST_TRIALS)
        ]
        is_whole = isinstance(batch, Mapping) and not trials[0][0].spread
        if len(trials) == 1 and not is_whole:
            return trials[0]
        device = next((tensor.device for tensor in tensors_in(batch)), randomness.CPU)
        found = next((trial for trial in trials if _runs(model, self._call(batch, *trial), device)), None)
        if found is None and is_whole:
            console.warn(
                f"The network's forward names none of a batch's keys, {', '.join(map(repr, batch))}, and fails on the "
                "whole dict. Name its parameters after keys, or have collate_fn return (features, target)."
            )
        return found or trials[0]

    def _options(self, model: nn.Module, batch: Any, route: Route) -> list[tuple[torch.dtype, ...]]:
        tensors = tensors_in(route.features(batch))
        labels = route.targets(batch) if route.targets and self.loss_func is None else [None]
        embeds = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
        options: list[tuple[torch.dtype, ...]] = []
        for tensor in tensors:
            own = tensor.dtype if tensor.dtype in (torch.bool, torch.int32) else torch.int64
            if tensor.is_floating_point() or tensor.is_complex():
                options.append((tensor.dtype if tensor.is_complex() else self._float,))
            elif tensor is labels[0] and tensor.dtype != torch.uint8:
                options.append((self._cast_target(tensor).dtype,))
            elif embeds or (len(tensors) > 1 and (own == torch.bool or not _are_values(tensor, route))):
                options.append((own, self._float))
            else:
                options.append((self._float, own))
        return options


def _are_values(tensor: torch.Tensor, route: Route) -> bool:
    """Among several arguments, integers other than pixels are more often lengths, masks or classes."""
    return route.is_pair or tensor.dtype == torch.uint8


def _own_loss(result: Any) -> tuple[Any, Any]:
    """The loss, and what metrics are to score."""
    if isinstance(result, Loss):
        return result, None
    if isinstance(result, list | tuple) and result and not hasattr(result, "loss"):
        value, output = result[0], result[1] if len(result) > 1 else None
    elif isinstance(result, torch.Tensor):
        value, output = result, None
    else:
        value, output = _field(result, "loss", None), _field(result, "logits", result)
    if not isinstance(value, Loss) and (not isinstance(value, torch.Tensor) or value.numel() != 1):
        raise UserError(
            f"With no loss_func the network must return its loss: one number, a tuple that begins with it, or "
            f"something with a field named loss. It gave a {type(result).__name__} that is none of those. "
            "Put labels in the batch, or pass a loss_func."
        )
    return value, output


def _field(result: Any, name: str, default: Any) -> Any:
    return result.get(name, default) if isinstance(result, Mapping) else getattr(result, name, default)


def _cast(features: Any, types: list[torch.dtype]) -> Any:
    if isinstance(features, torch.Tensor) and types:
        return features if features.dtype == types[0] else features.to(types[0])
    # A batch may hold more tensors than the first did, as a list of images does.
    remaining = itertools.chain(types, itertools.repeat(types[-1] if types else torch.float32))
    return map_tensors(features, lambda tensor: tensor.to(next(remaining)))


def _runs(model: nn.Module, call: Call, device: torch.device) -> bool:
    try:
        with evaluating(model), randomness.aside(0, device):
            call.run(model)
    except (RuntimeError, LookupError, TypeError, AttributeError, ValueError):
        return False
    finally:
        torch.clear_autocast_cache()  # Or the real pass would reuse weights that were cast without gradients.
    return True
