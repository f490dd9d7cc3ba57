"""Tell from digests of their samples whether several processes read the same stream, or each a part of it."""

import dataclasses
import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from wellcar.engine.batches.plain import bytes_of

_NUMBERS = {int, float}
# If chance gives 12 repeats on average, it gives none about once in 100,000 times.
_FEWEST, _BEYOND_CHANCE = 12, 4
_MOST_TOLERATED = 0.1

Digests = Sequence[int | None]
"""Of one process's samples, in order. None stands for a sample that has no digest."""


def digest(sample: Any) -> int | None:
    """The same in every process for equal contents. None if some part of it cannot be pickled."""
    hashed = hashlib.sha256()
    try:
        for part in _contents(sample):
            hashed.update(part)
    except Exception:  # Pickling runs the object's own code.
        return None
    return int.from_bytes(hashed.digest()[:7])


def _contents(value: Any) -> Iterator[Any]:
    """A tensor's pickle holds its address, and a set's order differs from one process to the next."""
    if isinstance(value, torch.Tensor):
        yield bytes_of(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str):
        yield ascii(value).encode()
    elif isinstance(value, Mapping):
        yield from _contents(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, set | frozenset):
        yield from _contents(sorted(value, key=str))
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= _NUMBERS:
        for item in value:
            yield from _contents(item)
    elif isinstance(value, torch.dtype) or hasattr(value, "__qualname__"):
        yield str(getattr(value, "__qualname__", value)).encode()
    elif dataclasses.is_dataclass(value):
        yield from _contents([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, int | float | bytes | list | tuple | np.generic | np.ndarray | None):
        yield pickle.dumps(value)
    else:
        # What pickle would store of it, which may hold tensors. The last two of the five are iterators.
        arguments, state, items, pairs = [*value.__reduce_ex__(4)[1:], None, None, None][:4]
        yield from _contents([arguments, state, list(items or ()), list(pairs or ())])


class Overlap(NamedTuple):
    shared: int
    """How many samples a process read that another had read too, or 0 if duplicates in the data explain them."""
    serious: bool


def find_overlap(readers: Sequence[Digests]) -> Overlap:
    """Among processes that should each read a part of their own.

    Data has duplicates, and a sampler may draw with replacement. Either would repeat samples within a process too.
    """
    known = [[one for one in digests if one is not None] for digests in readers]
    distinct = [set(digests) for digests in known if digests]
    if (others := len(distinct) - 1) < 1:
        return Overlap(0, False)
    sizes = [len(digests) for digests in distinct]
    repeated = sum(map(len, known)) - sum(sizes)
    shared = sum(sizes) - len(set().union(*distinct))
    possible = sum(sizes) - max(sizes)
    expected_repeats = shared / others
    all_shared = shared == possible >= 3 * others and not repeated
    if not all_shared and expected_repeats < _FEWEST + _BEYOND_CHANCE * repeated:
        return Overlap(0, False)
    return Overlap(shared, shared >= _MOST_TOLERATED * possible)
