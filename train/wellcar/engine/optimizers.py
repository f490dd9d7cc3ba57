"""The optimizer that the settings describe, or those of a task."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from wellcar.base.errors import UserError
from wellcar.engine.step_choice import has_train_step
from wellcar.engine.task import Task
from wellcar.settings.schema import Settings

# Each one's class, and the devices on which torch has it fused.
_OPTIMIZERS = {
    "adamw": ("AdamW", ("cpu", "cuda")),
    "adam": ("Adam", ("cpu", "cuda")),
    "sgd": ("SGD", ("cpu", "cuda")),
    "adagrad": ("Adagrad", ("cpu",)),
    "rmsprop": ("RMSprop", ()),
}


def task_optimizers(task: Task, model: nn.Module) -> dict[str, torch.optim.Optimizer]:
    """By name. A lone one has the empty name."""
    given, method = task.optimizer(model), f"{type(task).__name__}.optimizer()"
    if not isinstance(given, Mapping) or not given:
        named: dict[str, Any] = {"": given or build_optimizer(model, task.settings)}
    elif not has_train_step(task):
        raise UserError(f"{method} returns a dict, so the task must step them in train_step(self, run, batch).")
    elif odd := [name for name in given if not (isinstance(name, str) and name.isidentifier())]:
        raise UserError(f"{method} names an optimizer {odd[0]!r}. Use letters, digits and underscores.")
    else:
        named = dict(given)
    for optimizer in named.values():
        if not hasattr(optimizer, "param_groups"):
            raise UserError(
                f"{method} must return an optimizer, or a dict of them by name, and gave a {type(optimizer).__name__}. "
                'For several, return {"name": optimizer, ...}, and step them in train_step(self, run, batch).'
            )
    if len(set(map(id, named.values()))) < len(named):
        raise UserError(f"{method} returns one optimizer under two names. Give it one.")
    return named


def with_name(metric: str, optimizer: str) -> str:
    return f"{metric}_{optimizer}" if optimizer else metric


def parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it evaluates the loss itself, as often as it likes."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return isinstance(optimizer, torch.optim.LBFGS) or (closure is not None and closure.default is closure.empty)


def param_groups(optimizers: Mapping[str, torch.optim.Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers.values() for group in optimizer.param_groups]


def build_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise UserError(f"{type(model).__name__} has no parameters to train.")
    groups: list[dict[str, Any]] = [{"params": trained, "weight_decay": 0.0}]
    if settings.weight_decay:
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
    name, fused_on = _OPTIMIZERS[settings.optimizer]
    options: dict[str, Any] = {"momentum": settings.momentum} if name in ("SGD", "RMSprop") else {}
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    # Of the fused steps, only Adam's work on sharded tensors.
    fusable = not sparse and (name.startswith("Adam") or not any(hasattr(p, "device_mesh") for p in trained))
    if fusable and all(p.device.type in fused_on and p.is_floating_point() for p in trained):
        options["fused"] = True
    optimizer: torch.optim.Optimizer = getattr(torch.optim, name)(
        [group for group in groups if group["params"]], lr=settings.lr, **options
    )
    return optimizer


def fit_state(optimizer: torch.optim.Optimizer) -> None:
    """Give the state its parameters' layout. A fused step walks both by address, and on the CPU it does not check."""
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            alike = type(value) is torch.Tensor and value.shape == parameter.shape and not value.is_sparse
            if alike and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
