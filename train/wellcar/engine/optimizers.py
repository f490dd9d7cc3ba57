"""The optimizer that the settings describe, and the schedule of its learning rate."""

import math
from typing import Any

import torch
from torch import nn

from wellcar.base.errors import UserError
from wellcar.settings.schema import Settings

# Each one's class, and the devices on which torch has it fused.
_OPTIMIZERS = {
    "adamw": ("AdamW", ("cpu", "cuda")),
    "adam": ("Adam", ("cpu", "cuda")),
    "sgd": ("SGD", ("cpu", "cuda")),
    "adagrad": ("Adagrad", ("cpu",)),
    "rmsprop": ("RMSprop", ()),
}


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


class Schedule:
    """The rate follows from the step and the total alone, so a job that resumes with more epochs is reshaped."""

    def __init__(self, optimizer: torch.optim.Optimizer, settings: Settings, total: int | None) -> None:
        self._optimizer, self._shape = optimizer, settings.schedule
        self.active = settings.schedule != "constant" or settings.warmup > 0
        if total is None and (settings.schedule != "constant" or 0 < settings.warmup < 1):
            raise UserError("This schedule needs the number of steps, and the loader has no length. Set max_steps.")
        self._total = total or 0
        self._warmup = math.ceil(settings.warmup * self._total if settings.warmup < 1 else settings.warmup)
        self.peaks = [float(group["lr"]) for group in optimizer.param_groups]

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

    def scale(self, factor: float) -> None:
        for group, peak in zip(self._optimizer.param_groups, self.peaks, strict=False):
            group["lr"] = peak * factor
