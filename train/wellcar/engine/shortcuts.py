"""Faster ways to the same bits, which rely on torch's internals. Each falls back to the public way.

The profiler ranges and wrappers around an optimizer's `zero_grad` and `step` take a tenth of a small model's step.
"""

import torch
from torch.optim import Adam, AdamW, Optimizer

TESTED_TORCH = ("2.14",)
"""Add a version once tests/engine and tests/library pass on it with the shortcuts on."""
ENABLED = ".".join(torch.__version__.split(".")[:2]) in TESTED_TORCH
if ENABLED:
    from torch.optim.adam import adam
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_OPTIONS = ("lr", "weight_decay", "eps", "maximize", "capturable", "decoupled_weight_decay")


def zero_grad(optimizer: Optimizer) -> None:
    if not ENABLED or type(optimizer).zero_grad is not Optimizer.zero_grad or "zero_grad" in vars(optimizer):
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step(optimizer: Optimizer) -> None:
    if not ENABLED or not _is_plain_fused_adam(optimizer):
        optimizer.step()
        return
    work = []
    for group in optimizer.param_groups:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [optimizer.state[parameter] for parameter in parameters]
        if not all(states):  # The optimizer makes a parameter's state with its first gradient.
            optimizer.step()
            return
        work.append((group, parameters, states))
    with torch.no_grad():
        for group, parameters, states in work:
            adam(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in _OPTIONS},
            )


@torch.no_grad()
def multiply(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    if ENABLED:
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def _is_plain_fused_adam(optimizer: Optimizer) -> bool:
    """This is checked at each step, since a callback may add a hook, a group, or a scheduler, which wraps `step`."""
    return (
        type(optimizer) in (Adam, AdamW)
        and "step" not in vars(optimizer)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
        and all(group["fused"] and not group["amsgrad"] for group in optimizer.param_groups)
    )
