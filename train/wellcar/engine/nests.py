"""Batches and states are nests of mappings, lists, tuples and dataclasses, with tensors at the leaves."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(nest: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(nest, torch.Tensor):
        return change(nest)
    if isinstance(nest, Mapping):
        return _mapping_like(nest, {key: map_tensors(item, change) for key, item in nest.items()})
    if isinstance(nest, list | tuple):
        if type(nest) is PackedSequence:  # Its batch_sizes must stay on the CPU.
            data, *orders = map_tensors([nest.data, nest.sorted_indices, nest.unsorted_indices], change)
            return PackedSequence(data, nest.batch_sizes, *orders)
        return _sequence_like(nest, [map_tensors(item, change) for item in nest])
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        fields = (field.name for field in dataclasses.fields(nest) if field.init)
        return dataclasses.replace(nest, **{name: map_tensors(getattr(nest, name), change) for name in fields})
    return nest


def parts_of(nest: Any) -> dict[Any, Any] | None:
    """What it holds, by key, position or field. None for a leaf."""
    if isinstance(nest, Mapping):
        return dict(nest.items())
    if isinstance(nest, list | tuple):
        return dict(enumerate(nest))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest) if field.init}
    return None


def with_parts(nest: Any, parts: dict[Any, Any]) -> Any:
    """One of the same kind that holds these."""
    if isinstance(nest, Mapping):
        return _mapping_like(nest, parts)
    if isinstance(nest, list | tuple):
        return _sequence_like(nest, list(parts.values()))
    return dataclasses.replace(nest, **parts)


def _mapping_like(nest: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(nest) is dict or not isinstance(nest, MutableMapping):
        return items
    same_kind = copy.copy(nest)
    for key, item in items.items():
        same_kind[key] = item
    return same_kind


def _sequence_like(nest: Any, parts: list[Any]) -> Any:
    return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)


def tensors_in(nest: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(nest, found.append)
    return found


def count_bytes(nest: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(nest))


def concatenate(nests: Sequence[Any]) -> Any:
    """Join nests of one shape along the first axis of their leaves. Lists of anything but tensors are leaves."""
    first = nests[0]
    if isinstance(first, torch.Tensor):
        return torch.cat([torch.atleast_1d(tensor) for tensor in nests])
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: concatenate([nest[key] for nest in nests]) for key in first})
    if isinstance(first, list | tuple):
        if tensors_in(first):
            return tuple(concatenate(parts) for parts in zip(*nests, strict=True))
        return [item for nest in nests for item in nest]
    return None if first is None else list(nests)
