"""One rank's rows of a tensor that FSDP has cut along its first axis."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Shard:
    key: str
    """It names the same tensor on every rank."""
    shape: torch.Size
    """Of the whole."""
    rows: torch.Tensor
    """On `meta` if they are in a file, or on other ranks."""


def rows_of(length: int, rank: int, ranks: int) -> range:
    """FSDP cuts as torch.chunk does, so the last ranks may have none."""
    each = -(-length // ranks)
    return range(min(length, rank * each), min(length, (rank + 1) * each))


def cut_into(tensor: Any) -> int:
    """The number of ranks that hold different rows of it, or 0 if it is not cut by rows. Other ranks hold copies."""
    if not hasattr(tensor, "device_mesh"):
        return 0
    *copies, last = tensor.placements
    is_cut = last.is_shard(0) and all(placement.is_replicate() for placement in copies)
    return int(tensor.device_mesh.size(-1)) if is_cut else 0


def own_part(value: Any) -> torch.Tensor:
    """This rank's rows or the whole, in the same memory but without a gradient."""
    tensor = value.detach()
    part: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def count_writers(weights: Iterable[Any]) -> int:
    """The first this many ranks hold the whole model between them, and write its checkpoints."""
    return max(1, max(map(cut_into, weights), default=0))


def map_leaves(nest: Any, change: Callable[[torch.Tensor | Shard], Any]) -> Any:
    """Of a state that has been copied or read, whose containers are all plain."""
    if isinstance(nest, torch.Tensor | Shard):
        return change(nest)
    if isinstance(nest, dict):
        return {key: map_leaves(item, change) for key, item in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)(map_leaves(item, change) for item in nest)
    return nest
