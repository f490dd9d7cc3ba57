"""`wellcar.Shards`, and what the loop asks of it."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from wellcar.base.console import say
from wellcar.base.errors import UserError
from wellcar.data.shards import pieces
from wellcar.data.shards.ahead import Waiting, ahead
from wellcar.data.shards.buffer import Buffer, Capacity, Place, buffers
from wellcar.data.shards.files import Record, ShardFiles
from wellcar.data.shards.formats import Span
from wellcar.job.channel import Channel

_USUAL = Capacity(10_000, 128 << 20)


class Run(NamedTuple):
    """Items to hand out in order, of which `first` have been handed out before."""

    items: Sequence[Any]
    first: int
    place: Callable[[int], Place]
    """Where the stream stands once so many have been."""


class Shards:
    """A channel's JSON Lines, Parquet or tar files as a dataset, read where they lie and shuffled as they are read.

    `transform` makes a sample of a record, or returns None to leave it out. `buffer` is how many records are shuffled
    together: by default 10,000, or fewer if they pass 128 MB. Iterating gives this host's samples in the files' order.
    """

    def __init__(
        self, channel: Channel, transform: Callable[[Any], Any] | None = None, *, buffer: int | None = None
    ) -> None:
        if not isinstance(channel, Channel):
            raise UserError(f"Shards takes the channel that dataset() is given, not a {type(channel).__name__}.")
        if buffer is not None and not (isinstance(buffer, int) and buffer > 0):
            raise UserError(f"The buffer of Shards is a number of records, from 1 up, not {buffer!r}.")
        if type(self).__iter__ is not Shards.__iter__:
            raise UserError(f"Training would not call {type(self).__name__}.__iter__. Give Shards a transform instead.")
        self._files, self._transform = ShardFiles(channel), transform
        self._capacity = _USUAL if buffer is None else Capacity(buffer, sys.maxsize)

    def __iter__(self) -> Iterator[Any]:
        if not all(held := self._files.held()):
            say(
                f"Warning: Iterating over channel {self._files.channel.name} gives only this host's {sum(held):,} of "
                f"its {len(held):,} shards. What prepare() fits to them, such as a vocabulary, misses the rest.",
                any_rank=True,
            )
        return self._samples()

    def __len__(self) -> int:
        raise TypeError("Shards has no length. Return it as the dataset, with no DataLoader or Subset around it.")

    def __bool__(self) -> bool:
        return True

    def wellcar_files(self) -> tuple[str, bytes]:
        """A digest of the shards' names and sizes, and which of them this host can open."""
        return self._files.digest(), self._files.held()

    def wellcar_start(self, held: Sequence[bytes], rank: int, seed: int | None) -> Place:
        return Place(Buffer(pieces.plan(self._files, held, rank, seed)))

    def wellcar_resume(self, saved: Sequence[str | None], held: Sequence[bytes], rank: int) -> tuple[Place, bool]:
        """This rank's place, from those of all the ranks that saved. True if it is just what this rank had."""
        places = [Place.from_json(text) if text else Place(Buffer([])) for text in saved]
        pairs = zip(places, held, strict=False)
        if len(saved) == len(held) and all(has[one.shard] for place, has in pairs for one in place.buffer.pieces):
            return places[rank], True
        left = (piece for place in places for piece in place.pieces_left())
        number = 1 + max(place.buffer.number for place in places)
        buffer = Buffer(pieces.deal(left, held, rank), number)
        return Place(buffer, batches=max(place.batches for place in places)), False

    def wellcar_batches(
        self, place: Place, seed: int | None, size: Callable[[int], int], waiting: Waiting = bool
    ) -> Iterator[tuple[list[Any], Place]]:
        """The items of each batch from `place` on, and the place after it. `size` is given the batch's number."""
        items: list[Any] = []
        number = place.batches
        with contextlib.closing(self._runs(place, seed, waiting)) as runs:
            for run in runs:
                done = run.first
                while done < len(run.items):
                    more = run.items[done : done + size(number) - len(items)]
                    items, done = [*items, *more], done + len(more)
                    place = run.place(done)._replace(batches=number + 1)
                    if len(items) == size(number):
                        yield items, place
                        items, number = [], number + 1
        if items:
            yield items, place

    def wellcar_samples(self, items: Sequence[Any]) -> list[Any]:
        """This is the part of loading that data workers do."""
        decode, samples = self._files.decode, []
        for record in items:
            sample = decode(record)
            try:
                sample = self._transform(sample) if self._transform else sample
            except UserError as error:
                raise UserError(f"{self._files.where(record)}: {error}") from None
            except Exception as error:
                error.add_note(f"The record is in {self._files.where(record)}.")
                raise
            if sample is not None:
                samples.append(sample)
        return samples

    def wellcar_first(self, count: int) -> list[Any]:
        return list(itertools.islice(self._samples(), count))

    def wellcar_tokens(self, samples: Sequence[Any]) -> int:
        return 0

    def _runs(self, place: Place, seed: int | None, waiting: Waiting) -> Generator[Run, None, None]:
        first = place.done
        with contextlib.closing(ahead(buffers(self._files, place.buffer, self._capacity, seed), waiting)) as filled:
            for buffer in filled:
                yield Run(buffer.records, first, partial(Place, buffer))
                first = 0

    def _samples(self) -> Iterator[Any]:
        for record in self._in_order():
            yield from self.wellcar_samples([record])

    def _in_order(self) -> Iterator[Record]:
        for number, shard in enumerate(self._files.shards):
            for index, (stored, _, _) in enumerate(self._files.read(number, Span(), 0) if shard.location else ()):
                if stored is not None:
                    yield number, 0, index, stored
