"""Cut a number's range into pieces: a few at quantiles, and more wherever the target changes sharply."""

import heapq
from typing import Any

import numpy as np
import numpy.typing as npt

from wellcar.data.tables.cells import Floats

_CANDIDATES = 512
_ROWS_FOR_A_QUANTILE = 250
_QUANTILES = 8
_LEAST_ROWS = 5
# A cut must explain this many times what it would by chance.
_EVIDENCE = 12
_CLASSES = 10


def response_of(target: npt.NDArray[Any], classes: bool) -> Floats:
    """What a cut should explain, with a row for each sample: the commonest classes, or the quantity's rank."""
    if classes:
        counts = np.bincount(target)
        commonest = np.argsort(-counts, kind="stable")[: min(_CLASSES, len(counts) - 1)]
        return np.asarray(target[:, None] == commonest, np.float64)
    return np.searchsorted(np.sort(target), target)[:, None] / len(target)


def find_edges(values: Floats, response: Floats, bins: int) -> Floats:
    """At most `bins` pieces, from the least value to the greatest."""
    order = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
    values = values[order]
    plain = max(1, min(bins // 2, _QUANTILES, len(values) // _ROWS_FOR_A_QUANTILE))
    edges = values[_spread(len(values), plain + 1)]
    # Where a new value begins. Ties take none of these places, so a column of mostly zeros has all of its tail.
    starts = np.flatnonzero(np.diff(values, prepend=-np.inf, append=np.inf))
    starts = starts[_spread(len(starts), _CANDIDATES)]
    sums = np.cumsum(np.vstack([np.zeros(response.shape[1]), response[order]]), axis=0)[starts]
    cuts = starts[_best_cuts(starts, sums, _EVIDENCE * response.var(0).sum(), bins - plain)]
    return np.union1d(edges, (values[cuts - 1] + values[cuts]) / 2)


def find_peaks(values: Floats, response: Floats, edges: Floats) -> list[int]:
    """The pieces whose rows stand out from those on both sides, such as a price that only one kind of customer pays."""
    present = ~np.isnan(values)
    piece = np.searchsorted(edges[1:-1], values[present], side="right")
    rows = np.maximum(np.bincount(piece, minlength=len(edges) - 1), 1e-9)
    means = np.stack([np.bincount(piece, column, len(rows)) for column in response[present].T], 1) / rows[:, None]
    steps = np.diff(means, axis=0)
    clear = (steps**2).sum(1) / (1 / rows[1:] + 1 / rows[:-1]) > _EVIDENCE * response.var(0).sum()
    return [int(index) + 1 for index in np.flatnonzero(clear[1:] & clear[:-1] & ((steps[1:] * steps[:-1]).sum(1) < 0))]


def _spread(length: int, count: int) -> npt.NDArray[np.int64]:
    return np.unique(np.linspace(0, length - 1, count).round().astype(np.int64))


def _best_cuts(rows: npt.NDArray[Any], sums: Floats, least_gain: float, count: int) -> list[int]:
    """Grow a regression tree, best leaf first. `rows` and `sums` are running totals at each candidate."""
    cuts: list[int] = []
    leaves: list[tuple[float, int, int, int]] = []

    def consider(low: int, high: int) -> None:
        if high - low < 2:
            return
        total, whole = rows[high] - rows[low], sums[high] - sums[low]

        def gain_of(part_rows: npt.NDArray[Any], part_sums: Floats) -> Floats:
            excess = ((part_sums - np.outer(part_rows / total, whole)) ** 2).sum(1)
            enough = np.minimum(part_rows, total - part_rows) >= _LEAST_ROWS
            return np.asarray(excess * total / (part_rows * (total - part_rows)) * enough)

        # A narrow peak takes two cuts, of which the first alone may explain nothing.
        inner = slice(low + 1, high + 1)
        peak = gain_of(np.diff(rows[inner]), np.diff(sums[inner], axis=0)) / 2
        gain = np.maximum(peak, gain_of(rows[low + 1 : high] - rows[low], sums[low + 1 : high] - sums[low]))
        if gain.max() > least_gain:
            heapq.heappush(leaves, (-gain.max(), low, low + 1 + int(gain.argmax()), high))

    consider(0, len(rows) - 1)
    while leaves and len(cuts) < count:
        _, low, cut, high = heapq.heappop(leaves)
        cuts.append(cut)
        consider(low, cut)
        consider(cut, high)
    return cuts
