"""Which parts of a batch go to the network, and which to the loss function. Their signatures decide."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from wellcar.base import console
from wellcar.base.errors import UserError

_TARGETS = ("labels", "label", "targets", "target", "y")
_ADVICE = "Give the function the parameters that it needs, or have collate_fn return (features, target)."


class Route(NamedTuple):
    features: Callable[[Any], Any]
    spread: Literal["", "*", "**"]
    targets: Callable[[Any], Any] | None
    """The loss function's arguments after the output, as a sequence or by name. None stands for the features."""
    is_pair: bool = False


class _Signature(NamedTuple):
    names: list[str]
    """Of all parameters, with the positional ones first."""
    required: list[str]
    positional: float
    takes_any_name: bool
    options: tuple[str, ...] = ()
    """Those with a default other than None."""

    def takes(self, count: int) -> bool:
        return len(self.required) <= count <= self.positional

    @property
    def takes_target(self) -> bool:
        """Of a loss function: `loss(output, beta=0.5)` does not."""
        return self.takes(2) and not any(name in self.options for name in self.names[1:2])

    def has(self, name: Any) -> bool:
        return isinstance(name, str) and (self.takes_any_name or name in self.names)


def layout_of(batch: Any) -> Any:
    """Batches with equal layouts take the same route."""
    if isinstance(batch, list | tuple):
        return len(batch)
    return tuple(batch) if isinstance(batch, Mapping) else None


def is_torch_loss(loss_func: Any) -> bool:
    while isinstance(loss_func, functools.partial):
        loss_func = loss_func.func
    function = loss_func.forward if isinstance(loss_func, nn.Module) else loss_func
    return str(getattr(function, "__module__", "")).startswith("torch.nn.")


def find_routes(batch: Any, network: nn.Module, loss_func: Any) -> list[Route]:
    """One, or two if only trying can tell."""
    forward, loss = _signature(network), None if loss_func is None else _signature(loss_func)
    if loss and is_torch_loss(loss_func):  # What follows the target are options.
        loss = _Signature(loss.required, loss.required, len(loss.required), False)
    if isinstance(batch, Mapping):
        return _by_name(batch, forward, loss)
    if isinstance(batch, list | tuple) and len(batch) != 1:
        return _by_position(batch, forward, loss)
    is_wrapped = isinstance(batch, list | tuple)
    if is_wrapped and isinstance(batch[0], Mapping):
        return [_inside(route) for route in _by_name(batch[0], forward, loss)]
    route = Route(_itself, "", None if loss is None or loss.takes_target else _nothing)
    return [_inside(route) if is_wrapped else route]


def _by_position(batch: Any, forward: _Signature, loss: _Signature | None) -> list[Route]:
    count = len(batch)
    if loss is None:
        if count == 2 and _spreads(batch[0], forward) and len(names := _targets_in(forward.names)) == 1:
            return [Route(lambda batch: {**batch[0], names[0]: batch[1]}, "**", lambda batch: batch[1:])]
        if not forward.takes(count):
            raise UserError(
                f"With no loss_func the network is given a whole batch, but this one has {count} items and its "
                f"forward takes ({', '.join(forward.names)}). Pass a loss_func."
            )
        return [Route(tuple, "*", lambda batch: batch[-1:])]
    pair = Route(lambda batch: batch[0], "", lambda batch: batch[1:], is_pair=True)
    if count == 2 and _spreads(batch[0], forward):
        spread = Route(lambda batch: dict(batch[0]), "**", lambda batch: batch[1:])
        return [spread, pair] if forward.takes(1) else [spread]
    fitting = [taken for taken in range(1, count + 1) if forward.takes(taken) and loss.takes(1 + count - taken)]
    if count == 2 and fitting != [2]:
        return [pair]
    if len(fitting) != 1:
        how = f"the network could take {' or '.join(map(str, fitting))} of them" if fitting else "they do not add up"
        raise UserError(
            f"A batch has {count} items, which the network takes first and the loss function after the output. With "
            f"forward({', '.join(forward.names)}) and loss_func({', '.join(loss.names)}), {how}. {_ADVICE}"
        )
    taken = fitting[0]
    if optional := forward.names[max(1, len(forward.required)) : taken]:
        console.say(f"The network is given the first {taken} of a batch's {count} items, also as {_listed(optional)}.")
    return [Route(lambda batch: tuple(batch[:taken]), "*", lambda batch: batch[taken:])]


def _by_name(batch: Mapping[Any, Any], forward: _Signature, loss: _Signature | None) -> list[Route]:
    keys = list(batch)
    # A forward that names no key takes the dict, unless it has only **kwargs.
    whole = not any(name in keys for name in forward.names) and len(forward.required) <= 1 and forward.positional > 0
    unclaimed = [] if whole else [key for key in keys if not forward.has(key)]
    wanted, targets = _targets_of(keys, unclaimed, loss)
    if whole:
        rest = [key for key in keys if key not in wanted]
        routes = [Route(_itself, "", targets)]
        if len(rest) == len(wanted) == 1:  # As in {"image": ..., "label": ...} for a network that takes a tensor.
            routes.append(Route(lambda batch: batch[rest[0]], "", targets, is_pair=True))
        elif len(keys) == 1:
            routes.append(Route(lambda batch: batch[keys[0]], "", targets))
        return routes
    if missing := [name for name in forward.required if name not in keys]:
        raise UserError(f"The network's forward needs {missing[0]!r}, but a batch has the keys {_listed(keys)}.")
    # Given its labels, a network may return its loss in place of its output.
    withheld = [] if loss is None else [key for key in _targets_in(keys) if key not in forward.required]
    withheld += [key for key in wanted if key not in forward.names and loss]
    given = [key for key in keys if forward.has(key) and key not in withheld]
    if targets is not _whole and (unused := [key for key in keys if key not in given and key not in wanted]):
        console.warn(f"Neither the network nor the loss function takes {_listed(unused)} of each batch.")
    return [Route(lambda batch: {key: batch[key] for key in given}, "**", targets)]


def _targets_of(keys: list[Any], unclaimed: list[Any], loss: _Signature | None) -> tuple[list[Any], Callable[..., Any]]:
    """The keys that the loss function is given, and how to take them from a batch."""
    named = _targets_in(keys)
    if loss is None:
        return (named, lambda batch: (batch[named[0]],)) if len(named) == 1 else ([], _whole)
    asked = {name: name for name in loss.names[1:] if name in keys}
    others = [key for key in named or unclaimed if key not in asked]
    if asked and loss.names[1] not in ("batch", *asked) and len(others) == 1:
        asked = {loss.names[1]: others[0], **asked}
    if len(asked) > 1 and set(loss.required[1:]) <= set(asked):
        order = sorted(asked, key=lambda name: asked[name] not in named)  # Metrics are given the first.
        return list(asked.values()), lambda batch: {name: batch[asked[name]] for name in order}
    if not (loss.takes_target or (asked and loss.takes(2))):
        if loss.takes(1):
            return [], _nothing
        raise UserError(
            f"loss_func takes ({', '.join(loss.names)}), but a batch has the keys {_listed(keys)}. {_ADVICE}"
        )
    if loss.names[1:2] == ["batch"]:
        return [], _whole
    found = [name for name in loss.names[1:2] if name in keys] or named or unclaimed
    if len(found) > 1:
        raise UserError(
            f"The target could be any of {_listed(found)}. Name the loss function's second parameter after one of "
            "them, or call it batch to be given them all."
        )
    if found:
        return found, lambda batch: (batch[found[0]],)
    return ([], lambda batch: (batch[keys[0]],)) if len(keys) == 1 else ([], _whole)


def _spreads(features: Any, forward: _Signature) -> bool:
    """Whether they are a dict of the network's arguments, and not its one argument."""
    if not isinstance(features, Mapping) or len(forward.names) < 2 or not all(map(forward.has, features)):
        return False
    return set(forward.required) <= set(features) and any(name in features for name in forward.names)


def _signature(function: Any) -> _Signature:
    if isinstance(function, nn.DataParallel):
        function = function.module
    if isinstance(function, nn.Module):
        function = getattr(function, "_orig_mod", function).forward  # torch.compile's wrapper takes anything.
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return _Signature([], [], float("inf"), False)
    kinds, kind = [parameter.kind for parameter in parameters], inspect.Parameter
    named = [parameter for parameter in parameters if parameter.kind not in (kind.VAR_POSITIONAL, kind.VAR_KEYWORD)]
    positional = sum(parameter.kind != kind.KEYWORD_ONLY for parameter in named)
    return _Signature(
        names=[parameter.name for parameter in named],
        required=[parameter.name for parameter in named if parameter.default is kind.empty],
        positional=float("inf") if kind.VAR_POSITIONAL in kinds else positional,
        takes_any_name=kind.VAR_KEYWORD in kinds,
        options=tuple(one.name for one in named if one.default is not kind.empty and one.default is not None),
    )


def _inside(route: Route) -> Route:
    """For a batch that is a tuple of one."""
    features, targets = route.features, route.targets
    return route._replace(
        features=lambda batch: features(batch[0]), targets=None if targets is None else lambda batch: targets(batch[0])
    )


def _targets_in(names: list[Any]) -> list[Any]:
    return [name for name in names if name in _TARGETS]


def _listed(keys: list[Any]) -> str:
    return ", ".join(map(repr, keys))


def _itself(batch: Any) -> Any:
    return batch


def _whole(batch: Any) -> tuple[Any]:
    return (batch,)


def _nothing(batch: Any) -> tuple[()]:
    return ()
