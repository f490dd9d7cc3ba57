"""Compile a model in place, so that its weights keep their names."""

from typing import Any

import torch
from torch import nn

from wellcar.job.settings import Settings


def compile_model(model: nn.Module, mode: str) -> None:
    if not type(model).forward.__module__.startswith("torch.nn."):
        model.compile(mode=mode)
        return

    # Given only frames of torch's own, as by an nn.Sequential, torch 2.11 compiles nothing and does not say so.
    def call(*args: Any, **kwargs: Any) -> Any:
        return model._call_impl(*args, **kwargs)

    model._compiled_call_impl = torch.compile(call, mode=mode)


def uses_cuda_graphs(settings: Settings) -> bool:
    return settings.compile and settings.compile_mode in ("reduce-overhead", "max-autotune")


def keep_gradients(model: nn.Module) -> None:
    """A CUDA graph's next replay writes over its outputs, and the first piece's gradients are among them."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
