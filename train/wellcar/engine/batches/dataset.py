"""What the loop consumes, and its usual source: a dataset, in an order that follows from seed and epoch alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import IterableDataset

from wellcar.base.errors import UserError
from wellcar.engine import randomness
from wellcar.engine.batches.arrays import Arrays
from wellcar.engine.batches.tensors import is_plain_tensors, take_rows
from wellcar.engine.batches.transfer import Transfer, fitting_workers
from wellcar.engine.batches.workers import load, wanted_workers
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import count_bytes
from wellcar.engine.task import Task
from wellcar.settings.schema import Settings

# How many samples are loaded in search of the largest, and after how many of one size the search ends.
_MOST_SEARCHED, _ENOUGH_ALIKE = 1024, 64


class MicroBatch(NamedTuple):
    """One forward pass. A rank with no samples still has to join the collectives: it gets a filler of size 0."""

    batch: Any
    size: int


class RankBatch(NamedTuple):
    """This rank's part of one global batch of `samples` samples, which hold `tokens` tokens if they are text."""

    micro_batches: list[MicroBatch]
    samples: int
    tokens: int = 0


class Tokenized(ABC):
    """A built-in task's dataset of text."""

    @abstractmethod
    def count_tokens(self) -> npt.NDArray[np.int64]:
        """Of each sample, without padding."""

    def at_most(self) -> Any:
        """The samples as they would be if each took the most memory that one of its length can."""
        return self


class Batches(Protocol):
    steps: int | None
    """Batches in an epoch, if that is known."""
    batch_size: int | None
    epoch: int
    position: int
    """Batches of this epoch that are done. The loop advances it, since loading runs ahead."""

    def __iter__(self) -> Iterator[RankBatch]:
        """The rest of this epoch."""

    def next_epoch(self) -> None: ...

    def shrink(self) -> int | None:
        """Halve the micro-batches and return their new size, or None if they cannot be made smaller."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def is_indexed(dataset: Any) -> bool:
    """LitData's streams have both methods too, but are made to be read in order."""
    has_both = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_both and not isinstance(dataset, IterableDataset)


class DatasetBatches:
    steps: int | None
    batch_size: int | None

    def __init__(
        self, name: str, dataset: Any, collate: Callable[[list[Any]], Any], settings: Settings, world: World
    ) -> None:
        if not is_indexed(dataset):
            raise UserError(
                f"The {name} set is a {type(dataset).__name__}. It needs __len__ and __getitem__, "
                "or __iter__ if it is a stream."
            )
        self.samples = len(dataset)
        if not self.samples:
            raise UserError(f"The {name} set has no samples. Check the channel's files and how the task reads them.")
        resident = dataset.resident(world.device, world.local_size) if isinstance(dataset, Arrays) else None
        self.epoch = self.position = 0
        self.batch_size = settings.batch_size
        self.steps = -(-self.samples // settings.batch_size)
        self._largest = -(-min(settings.batch_size, self.samples) // world.size)
        self.micro_batch_size = min(settings.micro_batch_size or self._largest, self._largest)
        # Batch norm refuses to train on one sample, so a short batch goes to fewer ranks, and a filler has two.
        self._in_pairs = name == "train" and self.micro_batch_size > 2
        self._tokens = dataset.count_tokens() if isinstance(dataset, Tokenized) else None
        self._dataset, self._resident, self._collate = dataset, resident, collate
        self._shuffled, self._settings, self._world = name == "train", settings, world
        self._transfer = Transfer(world.device, settings.prefetch)
        self._workers: int | None = None

    def __iter__(self) -> Iterator[RankBatch]:
        if self._resident is not None:
            take = self._resident.take
            for parts, samples, _, _ in self._plan(self._world.device):
                yield RankBatch([MicroBatch(take(indices), size) for indices, size in parts], samples)
            return
        fetch = _Fetch(self._dataset, self._collate)
        # A tensor that is sent to a worker would take the whole epoch's order into shared memory with it.
        plan = (
            ([(indices.tolist(), size) for indices, size in parts], samples, tokens, seed)
            for parts, samples, tokens, seed in self._plan(randomness.CPU)
        )
        yield from map(self._transfer, load(fetch, plan, self._count_workers(fetch), self._world.device))

    def next_epoch(self) -> None:
        self.epoch, self.position = self.epoch + 1, 0

    def shrink(self) -> int | None:
        if self.micro_batch_size == 1:
            return None
        self.micro_batch_size = -(-self.micro_batch_size // 2)
        return self.micro_batch_size

    def largest_samples(self) -> list[int]:
        """Indices for a whole share, the largest first, and the same on every rank.

        Of a large set of the user's own, only some samples are looked at.
        """
        if self._tokens is not None:
            return [int(index) for index in np.argsort(-self._tokens, kind="stable")[: self._largest]]
        fetch, sizes = _Fetch(self._dataset, self._collate), dict[int, int]()
        spread = range(0, self.samples, -(-self.samples // (_MOST_SEARCHED * self._world.size)))
        for index in spread[self._world.rank :: self._world.size]:
            sizes[index] = count_bytes(fetch[[([index], 1)], 1, 0, 0])
            if len(sizes) == _ENOUGH_ALIKE and len(set(sizes.values())) == 1:
                break
        found = sorted((-size, index) for some in self._world.everyones(sizes) for index, size in some.items())
        return [found[place % len(found)][1] for place in range(self._largest)]

    def micro_batch_of(self, indices: list[int]) -> MicroBatch:
        """For measuring memory."""
        order = [(indices, len(indices))], len(indices), 0, 0
        dataset = self._dataset.at_most() if isinstance(self._dataset, Tokenized) else self._dataset
        share: RankBatch = self._transfer(_Fetch(dataset, self._collate)[order])
        return share.micro_batches[0]

    def state_dict(self) -> dict[str, Any]:
        split = self.micro_batch_size if self.micro_batch_size < self._largest else None
        done = min(self.position * self._settings.batch_size, self.samples)
        return {"epoch": self.epoch, "position": self.position, "samples": done, "micro_batch_size": split}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.position = state["epoch"], state["position"]
        if done := state.get("samples"):
            # Under another batch size a few samples are seen twice, and none is skipped.
            size = self._settings.batch_size
            self.position = -(-done // size) if done == self.samples else done // size
        if state["micro_batch_size"]:
            self.micro_batch_size = min(self.micro_batch_size, state["micro_batch_size"])

    def _plan(self, device: torch.device) -> Iterator[tuple[list[tuple[torch.Tensor, int]], int, int, int]]:
        """Each remaining batch's indices for this rank. With one `micro_batch_size`, ranks get as many parts."""
        seed, size, world = self._settings.seed, self._settings.batch_size, self._world
        if self._shuffled:
            generator = torch.Generator().manual_seed(randomness.derive(seed, "order", self.epoch))
            order = torch.randperm(self.samples, generator=generator).to(device)
        else:
            order = torch.arange(self.samples, device=device)
        epoch_seed = randomness.derive(seed, "batch", self.epoch, world.rank)
        for start in range(self.position * size, self.samples, size):
            indices = order[start : start + size]
            samples = min(size, self.samples - start)
            parts = [(indices, samples)]
            if world.size > 1 or samples > self.micro_batch_size:
                micro_batches = -(-samples // (world.size * self.micro_batch_size))
                takers = min(world.size, max(1, samples // 2)) if self._in_pairs else world.size
                share = indices.tensor_split(takers)[world.rank] if world.rank < takers else indices[:0]
                mine = share.tensor_split(micro_batches)
                parts = [
                    (part, len(part)) if len(part) else (indices[: min(2, self.micro_batch_size)], 0) for part in mine
                ]
            tokens = 0 if self._tokens is None else int(self._tokens[indices.numpy()].sum())
            yield parts, samples, tokens, (epoch_seed + start) % 2**32

    def _count_workers(self, fetch: "_Fetch") -> int:
        if self._workers is None:
            wanted = wanted_workers(self._settings, self._world)
            first = ([(list(range(self._largest)), self._largest)], self._largest, 0, 0)
            self._workers = wanted and fitting_workers(wanted, fetch[first], self._world.local_size)
        return self._workers


_Order = tuple[list[tuple[list[int], int]], int, int, int]
"""A share's micro-batches as indices and sizes, then its samples, its tokens and its seed."""


@dataclass(frozen=True)
class _Fetch:
    """Loads one share. Its randomness depends on the batch alone, not on which process loads it or when."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, order: _Order) -> RankBatch:
        parts, samples, tokens, seed = order
        with randomness.aside(seed):
            return RankBatch([MicroBatch(self._load(indices), size) for indices, size in parts], samples, tokens)

    def _load(self, indices: list[int]) -> Any:
        if isinstance(self.dataset, Arrays):
            return self.dataset.take(torch.tensor(indices))
        if getattr(self.collate, "__func__", None) is Task.collate and is_plain_tensors(self.dataset):
            return take_rows(self.dataset, indices)
        if many := getattr(self.dataset, "__getitems__", None):
            return self.collate(many(indices))
        return self.collate([self.dataset[index] for index in indices])
