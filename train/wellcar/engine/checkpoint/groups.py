"""Which parameters each optimizer holds, by name, since a callback may add or remove some."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from wellcar.engine.optimizers import param_groups

Layout = list[list[str | None]]
"""The names in each group, and last those that have left the groups but still have state. None for one that is gone."""


class Groups:
    def __init__(self, model: nn.Module, optimizers: Mapping[str, torch.optim.Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._first_inside = set(model.parameters())
        self.outside = [parameter for parameter in self._held() if parameter not in self._first_inside]
        """What the optimizers held beside the model at the start, such as a loss's own parameters."""

    def parameters(self) -> dict[str, torch.Tensor]:
        inside = dict(self._model.named_parameters())
        return inside | self.beside_the_model()

    def beside_the_model(self) -> dict[str, torch.Tensor]:
        """They have no names, and go by their order."""
        known = {*self._first_inside, *self._model.parameters(), *self.outside}
        added = [parameter for parameter in self._held() if parameter not in known]
        named = {f"outside parameter {index + 1}": parameter for index, parameter in enumerate(self.outside)}
        return named | {f"added parameter {index + 1}": parameter for index, parameter in enumerate(added)}

    def layouts(self) -> dict[str, Layout]:
        names = {parameter: name for name, parameter in self.parameters().items()}
        layouts = {}
        for name, optimizer in self._optimizers.items():
            lists = [*(group["params"] for group in optimizer.param_groups), _idle(optimizer)]
            layouts[name] = [[names.get(parameter) for parameter in parameters] for parameters in lists]
        return layouts

    def _held(self) -> list[torch.Tensor]:
        held = (parameter for group in param_groups(self._optimizers) for parameter in group["params"])
        return list(dict.fromkeys(held))


@contextlib.contextmanager
def idle_as_a_group(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """`state_dict` fails on the state of a parameter that is in no group, which it needs if it is put back."""
    if idle := _idle(optimizer):
        options = {name: value for name, value in optimizer.param_groups[0].items() if name != "param_names"}
        optimizer.param_groups.append({**options, "params": idle})
    try:
        yield
    finally:
        if idle:
            optimizer.param_groups.pop()


def arrange(
    optimizer: torch.optim.Optimizer, layout: Layout, parameters: Mapping[str, torch.Tensor], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """Give the optimizer the groups of its `saved` state, and return that without the parameters that are gone."""
    optimizer.param_groups[:], groups, gone = [], [], set()
    for names, group in zip(layout, saved["param_groups"], strict=False):
        optimizer.param_groups.append({"params": [parameters[name] for name in names if name]})
        gone |= {index for index, name in zip(group["params"], names, strict=True) if not name}
        lists = {key: group[key] for key in ("params", "param_names") if key in group}
        kept = {key: [item for item, name in zip(lists[key], names, strict=False) if name] for key in lists}
        groups.append(group | kept)
    state = {index: entry for index, entry in saved["state"].items() if index not in gone}
    return {"state": state, "param_groups": groups}


def _idle(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    return [key for key in optimizer.state if isinstance(key, torch.Tensor) and key not in held]
