"""Batches of `wellcar.Shards`. A rank reads the records and workers only decode them, so they change no order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.engine import randomness
from wellcar.engine.batches.dataset import MicroBatch
from wellcar.engine.batches.stream import Loaded, StreamBatches
from wellcar.engine.batches.transfer import fitting_workers
from wellcar.engine.batches.workers import load, wanted_workers
from wellcar.engine.distributed.world import World
from wellcar.engine.stop import Stopped
from wellcar.settings.schema import Settings

_Batch = tuple[list[Any], Any]
"""Its records, and the place after it."""
_Order = tuple[list[Any], int, int]
"""A batch's records, the size of a micro-batch, and a seed."""


@runtime_checkable
class ShardSet(Protocol):
    """`data/shards/dataset.py` says what each does. A place has `batches` and `to_json`."""

    def wellcar_files(self) -> tuple[str, bytes]: ...

    def wellcar_start(self, held: Sequence[bytes], rank: int, seed: int | None) -> Any: ...

    def wellcar_resume(self, saved: Sequence[str | None], held: Sequence[bytes], rank: int) -> tuple[Any, bool]: ...

    def wellcar_batches(
        self, place: Any, seed: int | None, size: Callable[[int], int], waiting: Callable[[], object]
    ) -> Iterator[_Batch]: ...

    def wellcar_samples(self, items: Sequence[Any]) -> list[Any]: ...

    def wellcar_first(self, count: int) -> list[Any]: ...

    def wellcar_tokens(self, samples: Sequence[Any]) -> int: ...


class ShardBatches(StreamBatches):
    def __init__(
        self, name: str, dataset: ShardSet, collate: Callable[[list[Any]], Any], settings: Settings, world: World
    ) -> None:
        super().__init__(name, collate, settings, world)
        self._dataset, self._fetch = dataset, _Fetch(dataset, collate)
        digests, self._held = zip(*world.everyones(dataset.wellcar_files()), strict=True)
        if len(set(digests)) > 1:
            raise UserError(f"The ranks see other shards in the {name} set. Give each the same: wellcar deals them.")
        self._digest = digests[0]
        self._workers: int | None = None
        if idle := sum(not any(held) for held in self._held):
            console.warn(
                f"{idle} of the {world.size} processes are on hosts that were given no shard of the {name} set, so "
                "they compute nothing that counts, and batches are smaller. Give more files, or use fewer hosts."
            )

    def read(self, place: Any) -> Iterator[Loaded]:
        shuffled, seed = self.name == "train", self.settings.seed
        if place is None and self.position:
            return  # This rank has had no sample in this epoch.
        if place is None:
            order = randomness.derive(seed, "shards", self.epoch) if shuffled else None
            place = self._dataset.wellcar_start(self._held, self.world.rank, order)
        own_seed = randomness.derive(seed, "records", self.epoch, self.world.rank)
        batches = self._dataset.wellcar_batches(place, own_seed if shuffled else None, self.share_at, self._waiting)
        if shuffled and self.largest > 2:
            batches = _without_lone_last(batches)
        sent: deque[tuple[list[Any], int, Any]] = deque()

        def orders() -> Iterator[_Order]:
            for records, after in batches:
                batch_seed = randomness.derive(own_seed, after.batches)
                sent.append((records, batch_seed, after))
                yield records, self.micro_batch_size, batch_seed

        for micro_batches, tokens in self._load(orders()):
            records, batch_seed, after = sent.popleft()
            if micro_batches:
                yield Loaded(micro_batches, after, partial(self._again, records, batch_seed), tokens)

    def first_samples(self, count: int) -> list[Any]:
        source = next(rank for rank, held in enumerate(self._held) if any(held))
        with randomness.aside(0):
            own = self._dataset.wellcar_first(count) if self.world.rank == source else []
        samples: list[Any] = self.world.everyones(own)[source]
        return samples

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's has every rank's place, since fewer ranks may have to go on from them all."""
        places = self.world.gather(self.place and self.place.to_json())
        return {**super().state_dict(), "shards": self._digest, "places": places}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        places = self.world.broadcast(state.get("places"))
        if not self.position:
            return
        if state.get("shards") != self._digest:
            raise UserError(
                "The shards are not those that this job's checkpoint was reading. Put them back, or give --fresh."
            )
        self.place, exact = self._dataset.wellcar_resume(places, self._held, self.world.rank)
        if not exact:
            console.say("The processes or their files have changed, so the rest of this epoch is dealt out anew.")

    def _waiting(self) -> None:
        """A store may stay silent for longer than a stop has."""
        if self.stopping():
            raise Stopped

    def _load(self, orders: Iterator[_Order]) -> Iterator[tuple[list[MicroBatch], int]]:
        first = list(itertools.islice(orders, 1))
        if self._workers is None and first:
            wanted = wanted_workers(self.settings, self.world)
            self._workers = wanted and fitting_workers(wanted, self._fetch[first[0]], self.world.local_size)
        return load(self._fetch, itertools.chain(first, orders), self._workers or 0, self.world.device)

    def _again(self, records: list[Any], seed: int) -> list[MicroBatch]:
        return self._fetch[records, self.micro_batch_size, seed][0]


@dataclass(frozen=True)
class _Fetch:
    """Loads one share, and counts its tokens. Its randomness depends on the batch alone."""

    dataset: ShardSet
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, order: _Order) -> tuple[list[MicroBatch], int]:
        records, limit, seed = order
        with randomness.aside(seed):
            samples = self.dataset.wellcar_samples(records)
            count = -(-len(samples) // limit)
            parts = [
                samples[part * len(samples) // count : (part + 1) * len(samples) // count] for part in range(count)
            ]
            return [MicroBatch(self.collate(part), len(part)) for part in parts], self.dataset.wellcar_tokens(samples)


def _without_lone_last(batches: Iterator[_Batch]) -> Iterator[_Batch]:
    """Batch norm refuses to train on one sample, so a last batch of one joins the batch before it."""
    for (records, place), following in itertools.pairwise(itertools.chain(batches, [None])):  # type: ignore[misc]
        if following and len(following[0]) == 1:
            yield records + following[0], following[1]
            return
        yield records, place
