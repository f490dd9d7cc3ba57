"""The identity of a job that is made of live objects. Initial weights are no part of it: they are rarely seeded."""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from wellcar.job.identity import Identity
from wellcar.job.secrets import redact
from wellcar.job.settings import Settings, affects_result
from wellcar.library.loader import first_samples

_SAMPLES = 16


def identify(
    settings: Settings, loaders: dict[str, Any], network: nn.Module, optimizer: torch.optim.Optimizer, loss_func: Any
) -> Identity:
    given = {name: value for name, value in settings.model_dump(exclude_unset=True).items() if affects_result(name)}
    groups = [
        {name: value for name, value in group.items() if isinstance(value, float | tuple) and name != "initial_lr"}
        for group in optimizer.param_groups
    ]
    described = {
        **redact(given),
        "optimizer": f"{type(optimizer).__name__} {groups}",
        "batch_size": getattr(loaders["train"], "batch_size", None),
        "sampler": type(getattr(loaders["train"], "sampler", None)).__name__,
    }
    shapes = [(name, list(parameter.shape), parameter.requires_grad) for name, parameter in network.named_parameters()]
    modules = [*network.modules(), *(loss_func.modules() if isinstance(loss_func, nn.Module) else ())]
    layers = [(type(module).__name__, re.sub(r"0x[0-9a-f]+", "", module.extra_repr())) for module in modules]
    options = {name: value for name, value in getattr(loss_func, "__dict__", {}).items() if name != "training"}
    code = [shapes, layers, sorted({_source(item) for item in (*modules, loss_func)}), _plain(options)]
    return Identity(described, {name: _digest(_data(loader)) for name, loader in loaders.items()}, _digest(code))


def _data(loader: Any) -> Any:
    """Tensors are hashed whole. Of any other dataset, the length and some samples."""
    dataset = getattr(loader, "dataset", loader)
    if type(dataset) is TensorDataset:
        return dataset.tensors
    if isinstance(loader, list | tuple):
        return loader
    return [
        type(dataset).__name__,
        len(dataset) if hasattr(dataset, "__len__") else None,
        first_samples(loader, _SAMPLES),
    ]


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in options.items() if isinstance(value, str | int | float) or name == "_buffers"
    }


def _source(item: Any) -> str:
    """The user's own code. A library's is known by its name, so that an upgrade does not orphan checkpoints."""
    owner = item if inspect.isroutine(item) else type(item)
    with contextlib.suppress(OSError, TypeError):
        if not re.search(r"(site|dist)-packages", inspect.getfile(owner)):
            return inspect.getsource(owner)
    return str(owner.__qualname__)


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts(value):
        digest.update(part)
    return digest.hexdigest()[:16]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _parts(item)
    else:
        yield repr(value if isinstance(value, str | bytes | int | float | None) else type(value).__name__).encode()
