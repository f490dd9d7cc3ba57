"""Fit the preprocessing on training rows, and turn parsed columns into the network's two input arrays."""

import heapq
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from wellcar.data.tables.cells import WHOLE, Floats, as_numbers, as_text, floats, is_number_type, without_missing

MAX_CATEGORIES = 10_000
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|index|unnamed.*|row[\W_]?(num|number)?))$|[a-z](Id|ID)$")
_CANDIDATES = 512
_ROWS_FOR_A_QUANTILE = 250
_QUANTILES = 8
_LEAST_ROWS = 5
# A cut must explain this many times what it would by chance.
_EVIDENCE = 12
_CLASSES = 10


class Number(TypedDict):
    column: str
    part: str | None
    """What is taken from a date."""
    center: float
    scale: float
    edges: list[float]
    """Of the pieces, after centring and scaling."""
    peaks: list[int]
    """The pieces that also get a flag, as slopes are slow to learn a narrow peak."""
    gaps: bool
    limits: NotRequired[list[float]]
    """A value beyond them counts as the nearer one."""
    known: NotRequired[list[float]]
    """Outside this range, a value fades into a missing one."""
    since: NotRequired[str]
    """Another column of dates, which is subtracted."""


class Category(TypedDict):
    column: str
    values: list[str]
    """The empty string stands for a missing value."""


def fit_number(column: str, part: str | None, values: Floats, response: Floats, bins: int) -> Number | None:
    """None for a constant."""
    values = date_part(values, part)
    present = np.sort(values[~np.isnan(values)])
    gaps = len(present) < len(values)
    if not len(present) or (present[0] == present[-1] and not gaps):
        return None
    center = present[len(present) // 2]
    # Clipped, so that one wild value does not flatten all the others.
    low, high = present[len(present) // 100], present[-1 - len(present) // 100]
    scale = (np.clip(present, low, high) if low < high else present).std() or 1.0
    edges = np.unique(((find_edges(values, response, bins) - center) / scale).astype(np.float32).round(5))
    return Number(
        column=column,
        part=part,
        center=float(center),
        scale=float(scale),
        edges=[round(float(edge), 5) for edge in edges],
        peaks=find_peaks((values - center) / scale, response, edges) if len(edges) > 3 else [],
        gaps=gaps,
    )


def fit_category(column: str, text: pa.Array) -> Category:
    """Values too rare to learn from are treated like those that training never saw."""
    counts = pa.Table.from_struct_array(text.value_counts()).sort_by(
        [("counts", "descending"), ("values", "ascending")]
    )
    least = 1 if len(counts) <= 100 else 3
    values = counts.filter(pc.greater_equal(counts["counts"], least))["values"][:MAX_CATEGORIES]
    return Category(column=column, values=values.to_pylist())


def looks_like_id(name: str, values: Any, first: bool, rows: int) -> bool:
    """`values` are a sample of the table's `rows`: floats for numbers, text for categories."""
    if isinstance(values, np.ndarray):
        if len(values) < 8 or (values != np.floor(values)).any() or len(np.unique(values)) < len(values):
            return False
        return bool(_ID_NAME.search(name) or (first and np.ptp(values) < rows))
    present = values.filter(pc.not_equal(values, ""))
    distinct = len(present.unique())
    return bool(distinct > max(20, len(present) / 2) or distinct == len(values) >= 8)


def columns_of(feature: Mapping[str, Any]) -> list[str]:
    return [feature[key] for key in ("column", "since") if key in feature]


def has_gaps(values: Any) -> bool:
    """`values` are floats for numbers, and text for categories."""
    return bool(np.isnan(values).any() if isinstance(values, np.ndarray) else pc.any(pc.equal(values, "")).as_py())


def in_content_order(features: list[Any]) -> list[Any]:
    """So that neither the names of the columns nor their order changes the model."""
    return sorted(features, key=lambda feature: json.dumps({**feature, "column": None, "since": None}))


def category_text(column: pa.Array, missing: Sequence[str] | None) -> pa.Array:
    """One spelling for each value, whichever program wrote it."""
    coded = as_text(column).dictionary_encode()
    text = pc.utf8_normalize(without_missing(coded.dictionary, missing), "NFC")
    text = pc.replace_substring_regex(text, WHOLE, r"\1")
    text = pc.if_else(pc.match_substring_regex(text, "(?i)^(true|false)$"), pc.utf8_lower(text), text)
    return text.take(coded.indices).fill_null("")


def date_part(seconds: Floats, part: str | None) -> Floats:
    if part in (None, "time", "interval"):
        return seconds
    if part == "hour":
        return seconds % 86400 / 3600
    days = np.floor(seconds / 86400)
    if part == "weekday":
        return np.asarray((days + 3) % 7)
    dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    since = dates - dates.astype("datetime64[Y]" if part == "day_of_year" else "datetime64[M]")
    return np.where(np.isnan(days), np.nan, since.astype(np.float64))


def encode(
    parsed: Mapping[str, Any], state: Mapping[str, Any], missing: Sequence[str] | None
) -> dict[str, npt.NDArray[Any]]:
    """Scaled numbers with NaN for the missing, and each category's row in one embedding table, or 0 if it has none."""
    rows = len(next(iter(parsed.values())))
    numbers = np.empty((len(state["numbers"]), rows), np.float32)
    for row, number in zip(numbers, state["numbers"], strict=True):
        values = date_part(floats(parsed[number["column"]]), number["part"])
        if "since" in number:
            values = values - floats(parsed[number["since"]])
        np.clip((values - number["center"]) / number["scale"], -1e30, 1e30, out=row, casting="same_kind")
    categories, offset = np.empty((len(state["categories"]), rows), np.int32), 1
    for codes, category in zip(categories, state["categories"], strict=True):
        index = _category_index(parsed[category["column"]], category["values"], missing)
        codes[:] = np.asarray(pc.add(index, offset).fill_null(0))
        offset += len(category["values"])
    return {"numbers": np.ascontiguousarray(numbers.T), "categories": np.ascontiguousarray(categories.T)}


def _category_index(column: pa.Array, values: list[str], missing: Sequence[str] | None) -> pa.Array:
    text, known = category_text(column, missing), pa.array(values, pa.string())
    index = pc.index_in(text, known)
    if index.null_count and is_number_type(column.type):
        # pandas has read the code 007 as the number 7.
        index = pc.coalesce(index, pc.index_in(text, as_text(pa.array(as_numbers(known, "point")[0]))))
    if index.null_count:
        loose_text, loose_known = (pc.utf8_lower(pc.utf8_normalize(words, "NFKC")) for words in (text, known))
        index = pc.coalesce(index, pc.index_in(loose_text, loose_known))
    return index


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
