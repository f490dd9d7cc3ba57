"""A user's DataLoader as the loop's batch source. It is iterated as a plain loop would, so the weights are the same."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from wellcar.base.errors import UserError
from wellcar.engine import randomness, shortcuts
from wellcar.engine.batches.dataset import MicroBatch, RankBatch
from wellcar.engine.batches.tensors import is_plain_tensors, take_rows
from wellcar.engine.batches.transfer import Transfer, fitting_workers
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import map_tensors, tensors_in
from wellcar.settings.schema import Settings


class LoaderBatches:
    steps: int | None
    batch_size: int | None

    def __init__(self, loader: Iterable[Any], settings: Settings, world: World) -> None:
        self._loader: Any = _with_safe_workers(loader, world)
        self._world, self._micro_batch_size = world, settings.micro_batch_size
        self._transfer = Transfer(world.device, settings.prefetch)
        try:
            self.steps = len(self._loader)
        except TypeError:
            self.steps = None
        if len(counts := set(world.broadcast(world.gather(self.steps)))) > 1:
            raise UserError(
                f"The ranks' loaders have {' and '.join(sorted(map(str, counts)))} batches, so some would wait. "
                "Give each the same number, as a DistributedSampler does."
            )
        sampler = getattr(loader, "batch_sampler", None)
        self.batch_size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
        self.epoch = self.position = 0
        # The loader and whatever orders its samples. Any of them may have a generator, or want the epoch.
        self._parts = [self._loader, *samplers(loader)]
        self._epoch_start: dict[str, Any] | None = None
        self._restored = False

    def __iter__(self) -> Iterator[RankBatch]:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        batches = self._replay() if self._restored else self._begin()
        self._restored = False
        return map(self._share, batches)

    def next_epoch(self) -> None:
        self.epoch, self.position, self._epoch_start = self.epoch + 1, 0, None

    def shrink(self) -> None:
        """A user's batch is split only if `micro_batch_size` asks for it."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self.position, "epoch_start": self._epoch_start or self._capture()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.position, self._epoch_start = state["epoch"], state["position"], state["epoch_start"]
        self._restored = True

    def _begin(self) -> Iterator[Any]:
        self._epoch_start = self._capture()
        return _iterate(self._loader)

    def _replay(self) -> Iterator[Any]:
        """Start the epoch as it first started, and load again the batches that are done.

        That costs their loading time, and is the one way to bring every worker's random state to where it was.
        """
        assert self._epoch_start
        now = randomness.capture()
        if self.epoch and getattr(self._loader, "persistent_workers", False):
            iter(self._loader)  # Only their first epoch draws a seed for the workers.
        randomness.restore(self._epoch_start["global"])
        for generator, state in zip(self.generators(), self._epoch_start["generators"], strict=False):
            generator.set_state(state)
        batches = _iterate(self._loader)
        if self.position:
            for _ in itertools.islice(batches, self.position):
                pass
            randomness.restore(now)
        return batches

    def generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _capture(self) -> dict[str, Any]:
        return {"global": randomness.capture(), "generators": [item.get_state() for item in self.generators()]}

    def _share(self, batch: Any) -> RankBatch:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            got = f"{len(batch)} items" if isinstance(batch, list | tuple) else f"a {type(batch).__name__}"
            raise UserError(f"The loader must yield (features, target), but gave {got}. For other batches, see Task.")
        size, limit = _size(batch), self._micro_batch_size
        batch = self._transfer(batch)
        if not limit or size <= limit:
            return RankBatch([MicroBatch(batch, size)], size * self._world.size)
        micro_batches = [
            MicroBatch(_rows(batch, start, limit), min(limit, size - start)) for start in range(0, size, limit)
        ]
        return RankBatch(micro_batches, size * self._world.size)


@contextlib.contextmanager
def generators_kept(*sets: object) -> Iterator[None]:
    """A user's loaders may share a generator, from which each pass over any of them draws."""
    found = [generator for one in sets if isinstance(one, LoaderBatches) for generator in one.generators()]
    states = [generator.get_state() for generator in found]
    try:
        yield
    finally:
        for generator, state in zip(found, states, strict=True):
            generator.set_state(state)


def samplers(loader: Any) -> list[Any]:
    batcher = getattr(loader, "batch_sampler", None)
    parts = (getattr(loader, "sampler", None), batcher, getattr(batcher, "sampler", None))
    return [part for part in parts if part is not None]


def first_samples(loader: Any, count: int) -> list[Any]:
    """Samples spread over a map-style dataset. They use fixed random numbers, and leave the job's as they were."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or dataset is None:
        return []
    with randomness.aside(0):
        try:
            return [dataset[index] for index in range(0, len(dataset), -(-len(dataset) // count) or 1)]
        except (KeyError, TypeError, NotImplementedError):
            return []  # The dataset takes keys other than integers, which only its sampler knows.


def _iterate(loader: Any) -> Iterator[Any]:
    plain = type(loader) is DataLoader and is_plain_tensors(loader.dataset) and loader.collate_fn is default_collate
    if not (plain and shortcuts.ENABLED) or loader.num_workers or loader.batch_sampler is None:
        return iter(loader)
    # One index operation makes each batch. A DataLoader draws a seed for its workers before its sampler runs, so
    # this draws one too, and the random numbers that follow are the same.
    indices = iter(loader.batch_sampler)
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    batches = (take_rows(loader.dataset, rows) for rows in indices)
    if loader.pin_memory and torch.cuda.is_available():
        return ([tensor.pin_memory() for tensor in batch] for batch in batches)
    return batches


def _size(batch: Any) -> int:
    for part in reversed(batch):
        for tensor in [part] if isinstance(part, torch.Tensor) else tensors_in(part):
            if tensor.ndim:
                return len(tensor)
    return 1


def _rows(batch: Any, start: int, count: int) -> Any:
    return map_tensors(batch, lambda tensor: tensor[start : start + count])


def _with_safe_workers(loader: Any, world: World) -> Any:
    """A copy whose workers fit in shared memory, and outlive a stop for long enough that it can be saved."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return loader
    batch = first_samples(loader, 1) * (loader.batch_size or 1)
    workers = fitting_workers(loader.num_workers, batch, world.local_size, loader.prefetch_factor or 2)
    loader, start = copy.copy(loader), functools.partial(_start_worker, loader.worker_init_fn)
    vars(loader).update(num_workers=workers, timeout=loader.timeout if workers else 0, worker_init_fn=start)
    return loader


def _start_worker(own: Callable[[int], None] | None, index: int) -> None:
    # torchrun and the terminal signal a whole process group, and torch raises wherever it is when a worker dies.
    os.setpgid(0, 0)
    if own:
        own(index)
