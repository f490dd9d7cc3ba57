"""A copy of a user's DataLoader that gives the same batches, with what the loop needs to know of them."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from wellcar.engine import randomness
from wellcar.engine.batches.overlap import digest
from wellcar.engine.batches.samplers import first_samples, from_torchdata, inner_parts, is_torch_loader, with_attributes
from wellcar.engine.batches.transfer import fitting_workers
from wellcar.engine.distributed.world import World

_first_random: int | None = None
"""In a data worker, a digest of the random states that it started with."""


class Collated(NamedTuple):
    batch: Any
    samples: int | None
    """How many went into it."""
    is_random: bool
    """Whether its worker has drawn random numbers, whose state no loader saves."""


def adapt(loader: Any, world: World, sets_epochs: bool) -> Any:
    """Its batches may come as `Collated`. Its workers fit in shared memory, and outlive a stop until it is saved."""
    if not isinstance(loader, DataLoader):
        return loader
    changes: dict[str, Any] = {}
    if loader.num_workers:
        batch = first_samples(loader, 1) * (loader.batch_size or 1)
        workers = fitting_workers(loader.num_workers, batch, world.local_size, loader.prefetch_factor or 2)
        start = functools.partial(_start_worker, loader.worker_init_fn)
        changes = {"num_workers": workers, "timeout": loader.timeout if workers else 0, "worker_init_fn": start}
        if sets_epochs and any(map(_hides_its_epoch, inner_parts(loader))):
            changes["persistent_workers"] = False
    batched, watched = loader.batch_sampler is not None, from_torchdata(loader) and bool(changes.get("num_workers"))
    if is_torch_loader(loader) and (watched or (batched and loader.collate_fn is not default_collate)):
        changes["collate_fn"] = functools.partial(_collate, loader.collate_fn, batched, watched)
    return with_attributes(loader, **changes) if changes else loader


def _hides_its_epoch(part: Any) -> bool:
    """A worker that lives on has its own copy of a dataset. Hugging Face's keep their epoch in shared memory."""
    is_dataset = hasattr(part, "__getitem__") or isinstance(part, IterableDataset)
    return is_dataset and hasattr(part, "set_epoch") and not type(part).__module__.startswith("datasets.")


def _collate(own: Callable[[Any], Any], batched: bool, watched: bool, samples: Any) -> Collated:
    # A dataset's __getitems__ may have joined them already.
    count = len(samples) if batched and isinstance(samples, list) else None
    batch = own(samples)
    return Collated(batch, count, watched and digest(randomness.capture()) != _first_random)


def _start_worker(own: Callable[[int], None] | None, index: int) -> None:
    global _first_random
    # torchrun and the terminal signal a whole process group, and torch raises wherever it is when a worker dies.
    os.setpgid(0, 0)
    if own:
        own(index)
    _first_random = digest(randomness.capture())
