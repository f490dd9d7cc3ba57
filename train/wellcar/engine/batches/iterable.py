"""Batches from any iterable of samples, or from a loader of whole batches."""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from wellcar.base import console
from wellcar.engine.batches.cutting import Cut, Cutter, Place, Split, is_loader
from wellcar.engine.batches.dataset import MicroBatch, RankBatch
from wellcar.engine.batches.reader import Cursor, Mark, Reader
from wellcar.engine.batches.splitting import check_alike, check_apart, declared_split, find_split, first_of_any_rank
from wellcar.engine.batches.stream import Loaded, StreamBatches
from wellcar.engine.distributed.world import World
from wellcar.engine.stop import Stopped
from wellcar.settings.schema import Settings

# How many of each rank's first samples are compared with the other ranks', and after how many batches.
_MOST_DIGESTS, _COMPARE_EVERY = 8192, 200


class IterableBatches(StreamBatches):
    def __init__(
        self, name: str, dataset: Any, collate: Callable[[list[Any]], Any], settings: Settings, world: World
    ) -> None:
        self._is_loader = is_loader(dataset)
        if self._is_loader:
            if name == "train" and (given := settings.model_fields_set & {"batch_size", "micro_batch_size"}):
                console.warn(f"The train set is a loader, whose batches are taken whole. {min(given)} has no effect.")
            size = (dataset.batch_size or 1) * world.size
            settings = settings.model_copy(update={"batch_size": size, "micro_batch_size": None})
        super().__init__(name, collate, settings, world)
        if self._is_loader and not dataset.batch_size:
            self.batch_size = None
        self.reader = Reader(name, dataset, settings.seed)
        self._split: Split | None = None
        self._followed: Split | None = None
        """That of the pass that is being read, which may be a checkpoint's."""
        self._first: bytes | None = None
        self._cuts: Iterator[Cut] | None = None
        self._epoch_before: Place | None = None
        """Where the last epoch ended, if the dataset in this process was read then."""
        self._resumed = self._has_ended = False
        self._said: set[str] = set()
        self._digests: dict[int, list[int | None]] | None = defaultdict(list)
        self._done = 0
        self._latest: tuple[int, int | None] | None = None

    def first_samples(self, count: int) -> list[Any]:
        """There are none of a loader, or of samples that cannot be pickled."""
        self._find_split(keep_samples=True)
        samples: list[Any] = pickle.loads(self._first)[:count] if self._first else []
        return samples

    def why_empty(self) -> str:
        if not (self.epoch or self._has_ended):
            return super().why_empty()
        return "It can be read only once. Return a new generator each time, or an object whose __iter__ starts anew" + (
            ", or set epochs to 1." if self.name == "train" else "."
        )

    def __iter__(self) -> Iterator[RankBatch]:
        try:
            for share in super().__iter__():
                yield share
                self._done += 1
                if self._done % _COMPARE_EVERY == 0:
                    self._compare()
        finally:
            if self._followed and self._followed.workers:
                self._cuts = None  # This ends the workers.
        self._compare()
        self._has_ended, self._digests = True, None

    def read(self, place: Place | None) -> Iterator[Loaded]:
        place = self._suited(place)
        resumed, self._resumed, self._first = self._resumed, False, None
        self._cuts = self._start(place, resumed)
        if resumed:
            self._cuts = self._once_all_are_ready(self._cuts)
        while cut := self._next_cut(place):
            again = partial(self._again, cut, place)
            if self._digests is not None:
                self._digests[cut.worker if place.split.by_worker else 0] += cut.digests
            assert cut.cursor
            self._latest = cut.cursor.items, cut.cursor.check
            cursors = list(place.cursors)
            cursors[cut.worker if place.split.by_worker else 0] = cut.cursor
            place = Place(place.split, tuple(cursors), (cut.worker + 1) % (place.split.workers or 1))
            yield Loaded(cut.micro_batches, place, None if self._is_loader else again)

    def next_epoch(self) -> None:
        place = self.place
        self._epoch_before = place if place and not place.split.workers else None
        super().next_epoch()

    def state_dict(self) -> dict[str, Any]:
        place = self.place if self.position else self._epoch_before
        return super().state_dict() | {"ranks": self.world.size, "stream": place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Every rank must call this."""
        super().load_state_dict(state)
        stored, self._resumed, self._latest = state.get("stream"), True, None
        if state.get("ranks", self.world.size) != self.world.size:
            stored = self._on_other_ranks(self.world.broadcast(stored), state["ranks"])
        place = stored and _as_place(*stored)
        self.place, self._epoch_before = (place, None) if self.position else (None, place)
        if self._digests:
            self._digests.clear()

    def _on_other_ranks(self, stored: Any, ranks: int) -> Any:
        """Rank 0's place holds for every rank, if all read the whole stream, both then and now."""
        if stored and not (_as_place(*stored).split.by_rank or self._find_split().by_rank):
            return stored
        if self.position:
            console.warn(
                f"The {self.name} stream splits itself by rank, and the checkpoint's place in it holds for {ranks} "
                f"rank{'s' * (ranks > 1)}, not {self.world.size}. So that no sample is lost, epoch {self.epoch + 1} "
                "starts again."
            )
        return None

    def _find_split(self, keep_samples: bool = False) -> Split:
        if self._split is None:
            dataset, workers = self.reader.dataset, min(self.world.everyones(self.settings.workers or 0))
            # LitData's datasets are their own iterators too, but start anew in each worker.
            is_generator = isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset)
            if workers and (self._is_loader or is_generator):
                what = "a loader, with workers of its own" if self._is_loader else "an iterator, which cannot be copied"
                console.say(f"The {self.name} set is {what}, so workers has no effect on it.")
                workers = 0
            if keep_samples or workers or self._is_loader or self.world.size > 1:
                self._split, samples = find_split(self.reader, self.epoch, workers, self.largest, self.world)
                self._first = first_of_any_rank(samples, self.world) if keep_samples else None
            else:
                self._split = Split(by_rank=False, by_worker=False, workers=0)
        return self._split

    def _suited(self, place: Place | None) -> Place:
        """The place to go on from, with as many workers as are now wanted if it holds for those."""
        split = self._find_split()
        if place is None:
            carried = None if self.position or split.workers else self._epoch_before
            return Place(split, carried.cursors if carried else (None,) * (split.workers if split.by_worker else 1), 0)
        if place.split.workers == split.workers:
            return place
        if any(one.workers > 1 for one in (place.split, split)) and not (place.split.by_worker or split.by_worker):
            assert place.cursors[0]
            return Place(split, place.cursors, place.cursors[0].takes % (split.workers or 1))
        self._say(
            f"The order of the {self.name} stream may depend on the number of workers, so this epoch goes on with "
            f"{place.split.workers}. The next has {split.workers}."
        )
        return place

    def _start(self, place: Place, resumed: bool) -> Iterator[Cut]:
        split = self._followed = place.split
        watched = self._digests is not None and (split.by_rank or split.by_worker)
        cutter = Cutter(
            reader=self.reader,
            collate=self.collate,
            epoch=self.epoch,
            place=place,
            resumed=resumed,
            rank=self.world.rank,
            ranks=self.world.size,
            batch_size=self.settings.batch_size,
            micro_batch_size=self.micro_batch_size,
            in_pairs=self.name == "train" and self.micro_batch_size > 2 and not self._is_loader,
            digested=_MOST_DIGESTS // (split.workers or 1) if watched else 0,
        )
        return cutter.cuts(pin=self.world.device.type == "cuda")

    def _once_all_are_ready(self, cuts: Iterator[Cut]) -> Iterator[Cut]:
        """Wait until every rank has found its place. That may take long, so a stop must not wait for it."""
        first: list[Cut] = []
        busy = True
        while True:
            cut = next(cuts, None) if busy else None
            busy = bool(cut and not cut.cursor)
            first += [cut] if cut and cut.cursor else []
            self.pulse()
            found = self.world.everyones((busy, self.stopping(), cut.notes if cut else []))
            for note in itertools.chain.from_iterable(notes for _, _, notes in found):
                self._say(note)
            if any(stop for _, stop, _ in found):
                del cuts  # Or the traceback would keep the workers alive.
                raise Stopped
            if not any(others_busy for others_busy, _, _ in found):
                return itertools.chain(first, cuts)

    def _next_cut(self, place: Place) -> Cut | None:
        """`place` is where the last one ended."""
        self._cuts = self._cuts or self._start(place, resumed=False)
        for cut in self._cuts:
            for note in cut.notes:
                self._say(note)
            if cut.cursor:
                return cut
            self.pulse()
        return None

    def _again(self, cut: Cut, before: Place) -> list[MicroBatch]:
        """A worker has not kept the samples, so the workers start again from before them."""
        if cut.again:
            return cut.again(self.micro_batch_size)
        self._cuts = None
        anew = self._next_cut(before)
        return anew.micro_batches if anew else []

    def _compare(self) -> None:
        """The first samples may have misled. Every rank must call this."""
        if declared_split(self.reader.dataset) is not None:
            return
        own = self._followed, self._latest, list((self._digests or {}).values())
        (split, *_), latest, ranks = zip(*self.world.everyones(own), strict=True)
        if not split.by_rank:
            check_alike(self.name, latest)
        if self._digests is None:
            return
        readers = [digests for rank in (ranks if split.by_rank else ranks[:1]) for digests in rank]
        if check_apart(self.name, readers, warn=True) or self._done * self.largest >= _MOST_DIGESTS:
            self._digests = None

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            console.say(note)


def _as_place(split: Any, cursors: Any, turn: int) -> Place:
    """A checkpoint gives back plain tuples."""
    found = [cursor and Cursor(*cursor) for cursor in cursors]
    marked = [cursor and cursor._replace(mark=cursor.mark and Mark(*cursor.mark)) for cursor in found]
    return Place(Split(*split), tuple(marked), turn)
