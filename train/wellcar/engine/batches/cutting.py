"""Cut a stream into one rank's batches, in the rank's own process or in data workers."""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from wellcar.engine import randomness
from wellcar.engine.batches.dataset import MicroBatch
from wellcar.engine.batches.overlap import digest
from wellcar.engine.batches.reader import Cursor, Reader
from wellcar.engine.batches.rows import count_samples
from wellcar.engine.batches.stream import share_of
from wellcar.engine.batches.transfer import pinned
from wellcar.engine.batches.workers import as_it_is
from wellcar.engine.nests import map_tensors, tensors_in

_WAIT_SECONDS = 0.01


class Split(NamedTuple):
    """What a dataset does by itself. If it does not split itself, each process reads all of it and keeps its share."""

    by_rank: bool
    by_worker: bool
    workers: int


class Place(NamedTuple):
    split: Split
    cursors: tuple[Cursor | None, ...]
    """One for each worker that reads a part of its own, or else one."""
    turn: int
    """The worker whose batch is next."""


@dataclass(frozen=True)
class Cut:
    """One rank's share of a batch. With no cursor, it only says that a reader is still at work."""

    worker: int
    notes: list[str]
    cursor: Cursor | None = None
    micro_batches: list[MicroBatch] = field(default_factory=list)
    digests: list[int | None] = field(default_factory=list)
    again: Callable[[int], list[MicroBatch]] | None = None
    ended: bool = False

    def pin_memory(self) -> "Cut":
        """A DataLoader calls this."""
        return replace(self, micro_batches=map_tensors(self.micro_batches, pinned))


@dataclass(frozen=True, kw_only=True)
class Cutter(IterableDataset[Cut]):
    reader: Reader
    collate: Callable[[list[Any]], Any]
    epoch: int
    place: Place
    resumed: bool
    rank: int
    ranks: int
    batch_size: int
    micro_batch_size: int
    in_pairs: bool
    """Batch norm refuses to train on one sample, so a short batch goes to fewer ranks."""
    digested: int
    """Of how many samples each reader is to give the digests."""
    ready: torch.Tensor | None = None
    """In shared memory: which workers have found their place."""

    def cuts(self, pin: bool) -> Iterator[Cut]:
        """In an order that does not depend on which worker is the quicker."""
        if not (workers := self.place.split.workers):
            return iter(self)
        shared = replace(self, ready=torch.zeros(workers, dtype=torch.bool).share_memory_())
        return _in_turns(in_workers(shared, self.reader, self.epoch, workers, pin), workers, self.place.turn)

    def __iter__(self) -> Iterator[Cut]:
        reader, split, info = self.reader, self.place.split, get_worker_info()
        worker = info.id if info else 0
        part = worker if split.by_worker else 0
        if part:
            reader.seed = randomness.derive(reader.seed, "worker", part)
        for _ in reader.go_to(self.epoch, self.place.cursors[part], self.resumed):
            yield Cut(worker, self._notes())
        if self.ready is not None:
            # A DataLoader takes from its workers in turn, so the batches of a quick one would pile up.
            self.ready[worker] = True
            while not self.ready.all():
                time.sleep(_WAIT_SECONDS)
                yield Cut(worker, self._notes())
        undigested = self.digested
        while True:
            number = reader.takes * split.workers + worker if split.by_worker else reader.takes
            own = number % (split.workers or 1) == worker
            if not (items := reader.take(self._count(number), noted=own)):
                yield Cut(worker, self._notes(), ended=True)
                return
            if own:
                digests = sample_digests(reader.dataset, items) if undigested > 0 else []
                undigested -= len(digests)
                pack = partial(self._pack, self._share(items), number)
                micro_batches = pack(self.micro_batch_size)
                yield Cut(worker, self._notes(), reader.cursor, micro_batches, digests, None if info else pack)

    def _count(self, number: int) -> int:
        """How many items to read for a batch."""
        by_rank = self.place.split.by_rank
        if is_loader(self.reader.dataset):
            return 1 if by_rank else self.ranks
        return share_of(self.batch_size, self.rank, self.ranks, number) if by_rank else self.batch_size

    def _share(self, items: list[Any]) -> Sequence[Any]:
        if self.place.split.by_rank:
            return items
        takers = min(self.ranks, max(1, len(items) // 2) if self.in_pairs else len(items))
        return _even_parts(items, takers)[self.rank] if self.rank < takers else []

    def _pack(self, items: Sequence[Any], number: int, limit: int) -> list[MicroBatch]:
        if is_loader(self.reader.dataset):
            return [MicroBatch(batch, count_rows(self.reader.dataset, batch)) for batch in items]
        seed = randomness.derive(self.reader.seed, "batch", self.epoch, self.rank, number)
        with randomness.aside(seed):
            # `collate` may pop a field, and gets the same samples again if the batch does not fit.
            copies = [dict(item) if type(item) is dict else item for item in items]
            parts = _even_parts(copies, -(-len(items) // limit))
            return [MicroBatch(self.collate(list(part)), len(part)) for part in parts]

    def _notes(self) -> list[str]:
        notes, self.reader.notes = self.reader.notes, []
        return notes


def is_loader(dataset: Any) -> bool:
    """Whether its items are whole batches."""
    return isinstance(dataset, DataLoader)


def count_rows(loader: DataLoader[Any], batch: Any) -> int:
    full = getattr(loader.batch_sampler, "batch_size", None)
    is_full = any(full in tensor.shape[:2] for tensor in tensors_in(batch))
    return count_samples(batch, full if is_full else None)


def sample_digests(dataset: Any, items: list[Any]) -> list[int | None]:
    if not is_loader(dataset):
        return [digest(sample) for sample in items]
    digests = []
    for batch in items:
        rows = count_rows(dataset, batch)
        columns = [tensor for tensor in tensors_in(batch) if tensor.shape[:1] == (rows,)]
        digests += [digest(row) for row in zip(*columns, strict=True)] if columns else [digest(batch)]
    return digests


def in_workers(items: IterableDataset[Any], reader: Reader, epoch: int, workers: int, pin: bool) -> Iterator[Any]:
    """Each worker has a copy of the `reader` that `items` reads with."""
    reader.reset()
    reader.lock = multiprocessing.Lock()
    generator = torch.Generator().manual_seed(randomness.derive(reader.seed, "workers", epoch))
    return iter(DataLoader(items, None, collate_fn=as_it_is, num_workers=workers, pin_memory=pin, generator=generator))


def _in_turns(cuts: Iterator[Cut], workers: int, first: int) -> Iterator[Cut]:
    waiting = [deque[Cut]() for _ in range(workers)]
    turns = deque(range(workers))
    turns.rotate(-first)
    while turns:
        worker = turns.popleft()
        while not waiting[worker]:
            cut = next(cuts)
            if cut.cursor or cut.ended:
                waiting[cut.worker].append(cut)
            else:
                yield cut
        cut = waiting[worker].popleft()
        if not cut.ended:
            turns.append(worker)
        yield cut


def _even_parts(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """Their lengths differ by one at most."""
    ends = [-(-len(items) * part // count) for part in range(1, count + 1)]
    return [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
