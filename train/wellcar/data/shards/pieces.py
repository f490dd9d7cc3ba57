"""Deal an epoch's reading to the ranks, so that each record goes to one of them and each has about as many bytes."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from wellcar.data.shards.files import ShardFiles

SLOTS = 1 << 16
# The slots over the golden ratio. Its multiples fall evenly into any range of them.
STRIDE = 40503
# Two ranks both read a piece only where the nearest whole one would shift more than this share of a rank's bytes.
_TOLERATED = 0.005


class Piece(NamedTuple):
    """What is left of a span of a shard. Checkpoints hold these fields, in this order."""

    shard: int
    start: int
    end: int | None
    weight: int
    cursor: int
    index: int = 0  # type: ignore[assignment]
    """Of the record at the cursor, within the span."""
    low: int = 0
    high: int = SLOTS
    """A record is this piece's if `low <= index * STRIDE % SLOTS < high`. Other pieces have the rest of the span."""
    seen: tuple[int, ...] = ()
    """The indices beyond the cursor that were trained on before the number of ranks changed."""


def plan(files: ShardFiles, held: Sequence[bytes], rank: int, seed: int | None) -> list[Piece]:
    """A rank's pieces for a whole epoch. `held` says for each rank which shards it can open."""
    own = (number for number, has in enumerate(held[rank]) if has)
    pieces = [Piece(number, *span, weight, span.start) for number in own for span, weight in files.spans(number)]
    return deal(pieces, held, rank, seed)


def deal(pieces: Iterable[Piece], held: Sequence[bytes], rank: int, seed: int | None = None) -> list[Piece]:
    """The ranks that can open the same shards divide them, and so need to know no others. None does not shuffle."""
    groups: dict[bytes, list[Piece]] = defaultdict(list)
    table = np.array([np.frombuffer(one, np.uint8) for one in held]).T.copy()
    for piece in pieces:
        groups[table[piece.shard].tobytes()].append(piece)
    own = []
    for holders, group in groups.items():
        if holders[rank]:
            own += _part(_shuffled(group, seed), sum(holders[:rank]), sum(holders))
    return own if len(groups) == 1 else _shuffled(own, seed)


def _shuffled(pieces: list[Piece], seed: int | None) -> list[Piece]:
    # numpy promises that RandomState, unlike its newer generators, gives the same numbers in every release.
    return pieces if seed is None else [pieces[at] for at in np.random.RandomState(seed).permutation(len(pieces))]


def _part(pieces: list[Piece], part: int, parts: int) -> list[Piece]:
    """Lay the pieces end to end, and cut them into equal lengths."""
    edges = [0, *itertools.accumulate(max(1, piece.weight) * (piece.high - piece.low) for piece in pieces)]

    def cut(number: int) -> int:
        exact = edges[-1] * number // parts
        after = bisect_left(edges, exact)
        nearest = min(edges[max(0, after - 1) : after + 1], key=lambda edge: abs(edge - exact))
        return nearest if abs(nearest - exact) <= _TOLERATED * edges[-1] / parts else exact

    first, last, own = cut(part), cut(part + 1), []
    for piece, edge in zip(pieces, edges, strict=False):
        low = max(piece.low, piece.low + (first - edge) // max(1, piece.weight))
        high = min(piece.high, piece.low + (last - edge) // max(1, piece.weight))
        if low < high:
            own.append(piece._replace(low=low, high=high))
    return own
