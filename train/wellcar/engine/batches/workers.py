"""Load batches in order, in data workers or without."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from wellcar.base.machine import cpu_count
from wellcar.engine.distributed.world import World
from wellcar.settings.schema import Settings


def wanted_workers(settings: Settings, world: World) -> int:
    if settings.workers is not None:
        return settings.workers
    spare = cpu_count() // world.local_size - 1
    return max(0, min(8, spare)) if world.device.type == "cuda" else 0


def load(fetch: Any, orders: Iterator[Any], workers: int, device: torch.device) -> Iterator[Any]:
    """`fetch[order]` for each of the orders."""
    if not workers:
        return map(fetch.__getitem__, orders)
    loader = DataLoader(
        fetch,
        batch_size=None,
        sampler=orders,
        collate_fn=as_it_is,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or it would draw from the global one.
    )
    return iter(loader)


def as_it_is(share: Any) -> Any:
    return share
