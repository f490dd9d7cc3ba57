"""The optimizer that the settings describe, or those of a task."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from wellcar.base.errors import UserError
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
    return {"": task.optimizer(model) or build_optimizer(model, task.settings)}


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
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            alike = type(value) is torch.Tensor and value.shape == parameter.shape and not value.is_sparse
            if alike and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
