"""The identity of a job that is made of live objects. Initial weights are no part of it: they are rarely seeded."""

import contextlib
import functools
import hashlib
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from wellcar.base.secrets import redact
from wellcar.engine.batches.samplers import first_samples, samplers
from wellcar.job.fingerprint import Identity
from wellcar.settings.schema import Settings, affects_result

_SAMPLES = 16
# How the step is computed, and what a scheduler adds.
_UNCOUNTED = ("fused", "foreach", "capturable", "initial_lr")


def identify(
    settings: Settings,
    loaders: dict[str, Any],
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_func: Any,
    ranks: int,
) -> Identity:
    given = {name: value for name, value in settings.model_dump(exclude_unset=True).items() if affects_result(name)}
    described = {
        **redact(given),
        "optimizer": f"{type(optimizer).__name__} {[_hyperparameters(group) for group in optimizer.param_groups]}",
        "batch_size": getattr(loaders["train"], "batch_size", None),
        "sampler": type(getattr(loaders["train"], "sampler", None)).__name__,
        # Each rank has a loader of its own, so a position in the data means nothing to another number of them.
        "ranks": ranks,
    }
    shapes = [
        (name, None if nn.parameter.is_lazy(parameter) else list(parameter.shape), parameter.requires_grad)
        for name, parameter in network.named_parameters()
    ]
    loss = list(loss_func.modules()) if isinstance(loss_func, nn.Module) else [loss_func]
    parts = [*network.modules(), *loss]
    layers = [(type(part).__name__, _options(part)) for part in parts]
    class_weights = list(loss_func.buffers()) if isinstance(loss_func, nn.Module) else []
    code = [shapes, layers, sorted(set(map(_source, parts))), class_weights]
    return Identity(described, {name: _digest(_data(loader)) for name, loader in loaders.items()}, _digest(code))


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """Those that are off are left out, since each release of torch adds some."""
    found = {name: value for name, value in group.items() if name not in _UNCOUNTED and _plain(value) and value}
    return {**found, "lr": float(group.get("lr") or 0), "params": len(group["params"])}


def _data(loader: Any) -> Any:
    """Tensors are hashed whole. Of any other dataset, the length and some samples."""
    if isinstance(loader, list | tuple):
        return loader
    dataset, collate = getattr(loader, "dataset", loader), getattr(loader, "collate_fn", None)
    # The folds of a cross-validation can differ in nothing but their samplers' indices.
    chosen = [_choice(part) for part in (*samplers(loader), dataset) if part is not dataset or type(part) is Subset]
    if type(dataset) is TensorDataset:
        content: Any = dataset.tensors
    else:
        size = len(dataset) if hasattr(dataset, "__len__") else None
        content = [type(dataset).__name__, size, first_samples(loader, _SAMPLES)]
    return [content, chosen, _source(collate), _options(collate)]


def _choice(sampler: Any) -> Any:
    if isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
        return sampler
    return [getattr(sampler, name, None) for name in ("indices", "weights", "num_samples", "batch_size", "drop_last")]


def _options(item: Any) -> dict[str, Any]:
    """The plain values that an object or a function was made with, such as a layer's number of heads."""
    if isinstance(item, functools.partial):
        return {"arguments": [item.args, item.keywords], **_options(item.func)}
    found = dict(getattr(item.__self__ if inspect.ismethod(item) else item, "__dict__", {}))
    if inspect.isfunction(item) and _is_own(item):
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            around = inspect.getclosurevars(item)
            found = {**around.globals, **around.nonlocals}
        found |= {"defaults": item.__defaults__, **(item.__kwdefaults__ or {})}
    return {
        name: value.__name__ if inspect.isroutine(value) else value
        for name, value in sorted(found.items())
        if name[0] != "_" and name != "training" and (_plain(value) or inspect.isroutine(value))
    }


def _plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | np.number | None)


def _source(item: Any) -> str:
    """The user's own code. A library's is known by its name, so that an upgrade does not orphan checkpoints."""
    if isinstance(item, functools.partial):
        return _source(item.func)
    owner = item if inspect.isroutine(item) else type(item)
    with contextlib.suppress(OSError, TypeError):
        if _is_own(owner):
            return inspect.getsource(owner)
    return str(owner.__qualname__)


def _is_own(code: Any) -> bool:
    return not re.search(r"(site|dist)-packages", inspect.getfile(code))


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
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    else:
        yield repr(
            value if isinstance(value, str | bytes | int | float | range | None) else type(value).__name__
        ).encode()
