"""Fill a buffer from a few pieces at once, shuffle it, and hand it out. Then the next.

A buffer follows from the pieces as they stood before it. So a place is those pieces and a count, and a resume fills
one buffer again, however far into the epoch it is.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wellcar.data.shards.files import Record, ShardFiles
from wellcar.data.shards.formats import Found, Span
from wellcar.data.shards.pieces import SLOTS, STRIDE, Piece

_PIECES_AT_ONCE = 4


class Capacity(NamedTuple):
    records: int
    bytes: int


@dataclass(frozen=True)
class Buffer:
    pieces: Sequence[Piece]
    """All that this rank had left of the epoch before it was filled."""
    number: int = 0
    records: Sequence[Record] = ()
    seen: dict[int, list[int]] = field(default_factory=dict)
    """For one that a checkpoint describes, and that has no records yet: what `Place.seen` gave then."""


class Place(NamedTuple):
    buffer: Buffer
    done: int = 0
    """Records of the buffer that have been handed out."""
    within: int = 0
    """Samples that have been handed out of those which the next records make together."""
    batches: int = 0

    def seen(self) -> dict[int, list[int]]:
        """The indices that are done, by the position of their piece. No record is in two pieces of one rank."""
        if not self.buffer.records:
            return self.buffer.seen
        indices = defaultdict(list)
        for shard, start, index, _ in self.buffer.records[: self.done]:
            indices[shard, start].append(index)
        spans = ((at, (piece.shard, piece.start)) for at, piece in enumerate(self.buffer.pieces))
        return {at: indices[span] for at, span in spans if span in indices}

    def pieces_left(self) -> list[Piece]:
        """For other ranks to go on with, in another order."""
        seen = self.seen()
        return [one._replace(seen=(*one.seen, *seen.get(at, ()))) for at, one in enumerate(self.buffer.pieces)]

    def to_json(self) -> str:
        counts = {"number": self.buffer.number, "done": self.done, "within": self.within, "batches": self.batches}
        return json.dumps({**counts, "pieces": self.buffer.pieces, "seen": list(self.seen().items())})

    @classmethod
    def from_json(cls, text: str) -> "Place":
        state = json.loads(text)
        pieces = [Piece._make([*fields, tuple(seen)]) for *fields, seen in state["pieces"]]
        buffer = Buffer(pieces, state["number"], seen=dict(state["seen"]))
        return cls(buffer, state["done"], state["within"], state["batches"])


def buffers(files: ShardFiles, first: Buffer, capacity: Capacity, seed: int | None) -> Generator[Buffer, None, None]:
    """`first` again, with its records, and all that follow it. With None for a seed, records keep their order."""
    pieces, number = list(first.pieces), first.number
    readers: dict[Piece, Generator[Found, None, None]] = {}
    try:
        while pieces:
            records, left = _fill(files, pieces, readers, capacity, 1 if seed is None else _PIECES_AT_ONCE)
            if seed is not None:
                order = np.random.RandomState(zlib.crc32(f"{seed} {number}".encode())).permutation(len(records))
                records = [records[at] for at in order.tolist()]
            yield Buffer(pieces, number, records)
            pieces, number = left, number + 1
    finally:
        for reader in readers.values():
            reader.close()


def _fill(
    files: ShardFiles,
    pieces: list[Piece],
    readers: dict[Piece, Generator[Found, None, None]],
    capacity: Capacity,
    width: int,
) -> tuple[list[Record], list[Piece]]:
    """Take turns among the first pieces. Returns the records, and the pieces as they then stand."""
    records: list[Record] = []
    waiting, opened, size = pieces[::-1], list[Piece](), 0
    while (waiting or opened) and len(records) < capacity.records and size < capacity.bytes:
        piece = waiting.pop() if waiting and len(opened) < width else opened.pop(0)
        reader = readers.pop(piece, None) or files.read(piece.shard, Span(piece.start, piece.end), piece.cursor)
        turn = Capacity(min(-(-capacity.records // width), capacity.records - len(records)), capacity.bytes // width)
        rest, taken = _take(piece, reader, turn, records)
        size += taken
        if rest:
            opened.append(rest)
            readers[rest] = reader
    return records, opened + waiting[::-1]


def _take(
    piece: Piece, reader: Generator[Found, None, None], turn: Capacity, records: list[Record]
) -> tuple[Piece | None, int]:
    """Append to `records`. Returns what is left of the piece, and the bytes that were taken."""
    shard, start, low, high, seen = piece.shard, piece.start, piece.low, piece.high, set(piece.seen)
    full, size = len(records) + turn.records, 0
    for index, (stored, length, cursor) in enumerate(reader, piece.index):
        if stored is not None and low <= index * STRIDE % SLOTS < high and index not in seen:
            records.append((shard, start, index, stored))
            size += length
            if len(records) == full or size >= turn.bytes:
                later = tuple(one for one in piece.seen if one > index)
                return piece._replace(cursor=cursor, index=index + 1, seen=later), size
    return None, size
