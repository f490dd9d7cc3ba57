"""How many samples a batch of any shape holds, and how to cut it into parts with whole samples."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from wellcar.base import console
from wellcar.engine.nests import parts_of, tensors_in, with_parts

_Path = tuple[Any, ...]
_ARRAYS = (torch.Tensor, np.ndarray)
_CONSTANTS = (str, bytes, int, float, np.generic, type(None))


class NoRows(Exception):
    """Says which part of a nest does not have a row for each sample."""


def count_samples(batch: Any, collated: int | None = None) -> int:
    """`collated` is how many samples the loader made it from, if that is known. A collate function may drop or add."""
    parts = list((parts_of(batch) or {0: batch}).values())
    if isinstance(batch, PackedSequence):
        parts = [batch]
    lengths = [found for part in parts if (found := _lengths(part))]
    if not lengths:
        return collated or 1
    shared = [length for length in lengths[-1] if all(length in others for others in lengths)]
    if collated:
        changed = shared and not any(collated in found for found in lengths)
        return shared[0] if changed and not is_time_first(batch, collated) else collated
    if shared:
        return shared[0]
    firsts = [found[0] for found in lengths]
    if firsts[0] > 1 and is_time_first(batch, firsts[-1]):
        return firsts[-1]
    if firsts[1:].count(firsts[-1]) > 1 and getattr(parts[0], "shape", ())[1:2] == (firsts[-1],):
        return firsts[-1]  # As for CTC: time first, then joined targets, then the lengths of both.
    # The longer parts have a row for each token or node.
    return min(firsts) or max(firsts)


def is_time_first(batch: Any, samples: int) -> bool:
    shapes = [tensor.shape for tensor in tensors_in(batch) if tensor.ndim]
    return any(shape[0] != samples for shape in shapes) and all(samples in shape[:2] for shape in shapes)


def _lengths(nest: Any) -> list[int]:
    """The numbers of samples that it may hold, with the likeliest first."""
    if isinstance(nest, _ARRAYS):
        return [len(nest)] if nest.ndim else []
    if isinstance(nest, PackedSequence):
        return [int(nest.batch_sizes[0])]
    if graphs := getattr(nest, "num_graphs", None) or getattr(nest, "batch_size", None):
        return [graphs] if isinstance(graphs, int) else []
    inner = [length for part in (parts_of(nest) or {}).values() for length in _lengths(part)]
    if not _is_list(nest):
        return inner
    return [*inner, len(nest)] if inner and not all(isinstance(item, Mapping) for item in nest) else [len(nest), *inner]


def _is_list(nest: Any) -> bool:
    return isinstance(nest, list | tuple) and not hasattr(nest, "_fields")


def _is_opaque(thing: Any) -> bool:
    """Such as a path or a vocabulary's settings, but not a graph."""
    held = getattr(thing, "__dict__", {}).values()
    return not (isinstance(thing, Sized) or _lengths(thing) or any(map(_lengths, held)))


class Rows:
    """Cuts nests of one layout.

    Three images in a list, each with three channels, look like three fields of three samples. So this remembers
    which lists have had an item for each sample.
    """

    def __init__(self, name: str, collated_by_torch: bool = False) -> None:
        """torch's own collate function puts only text in lists."""
        self._name, self._by_torch = name, collated_by_torch
        self._by_sample: dict[_Path, bool] = {}

    def cut(self, nest: Any, samples: int, start: int, stop: int, path: _Path = ()) -> Any:
        """Raises NoRows. What has no axis, such as a number, goes whole into every part."""
        if isinstance(nest, _ARRAYS):
            if nest.ndim and len(nest) != samples:
                raise self._fault(path, f"has shape {list(nest.shape)}", samples)
            if isinstance(nest, torch.Tensor) and nest.is_sparse:
                return nest.index_select(0, torch.arange(start, stop, device=nest.device))
            return nest[start:stop] if nest.ndim else nest
        parts = parts_of(nest)
        if isinstance(nest, _CONSTANTS) or (parts is None and _is_opaque(nest)):
            return nest
        if parts is None or isinstance(nest, PackedSequence):
            raise self._fault(path, f"is a {type(nest).__name__}", samples)
        if _is_list(nest) and self._lists_samples(nest, samples, path):
            return nest[start:stop]
        return with_parts(nest, {key: self.cut(one, samples, start, stop, (*path, key)) for key, one in parts.items()})

    def split(self, nest: Any, samples: int, limit: int) -> Iterator[tuple[Any, int]]:
        for start in range(0, samples, limit):
            stop = min(start + limit, samples)
            yield self.cut(nest, samples, start, stop), stop - start

    def _lists_samples(self, items: Any, samples: int, path: _Path) -> bool:
        has_rows = [any(tensor.ndim for tensor in tensors_in(item)) for item in items]
        if len(items) != samples or not path:
            found = False
        elif self._by_torch:
            found = all(isinstance(item, _CONSTANTS) for item in items)
        elif not any(has_rows):
            found = True
        elif not all(has_rows) or any(len(tensor) != samples for tensor in tensors_in(items) if tensor.ndim):
            found = all(has_rows) and self._by_sample.get(path, True)
        elif path in self._by_sample:
            found = self._by_sample[path]
        else:
            console.warn(
                f"{self._where(path)} is split as {samples} fields, though it may have an item for each of {samples} "
                "samples. If it has, use another batch size."
            )
            found = False
        self._by_sample[path] = found
        return found

    def _fault(self, path: _Path, what: str, samples: int) -> NoRows:
        return NoRows(f"{self._where(path)} {what}, and not a row for each of {samples} samples")

    def _where(self, path: _Path) -> str:
        return self._name + "".join(f"[{key!r}]" for key in path)
