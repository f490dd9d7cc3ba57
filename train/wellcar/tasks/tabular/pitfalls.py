"""Warn of columns that would make a model wrong, or its scores too good, from a sample of the training rows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from wellcar.base.console import warn
from wellcar.data.tables.cells import Floats
from wellcar.data.tables.names import listing
from wellcar.tasks.tabular.columns import FEW_VALUES, words_of

_MOST_ROWS = 20_000
_ID_NAME = re.compile(
    r"\b(id|sku|zip|(zip|post|postal) ?code"
    r"|(account|client|customer|employee|invoice|item|order|patient|product|store|user) ?(id|no|nr|number|code|key))$"
)
_HIGH_CODE = re.compile(r"9+[6-9](\.9+)?|32767|65535")
_LOW_CODE = re.compile(r"-([1-9]0*|9+\d(\.9+)?|([78])\3+|3276[78])")
_MOST_CODES = 3
# As shares of the error that chance gives.
_CLASS_ERROR, _RANK_ERROR = 0.02, 0.002
_LEAST_EVIDENCE = 30


def warn_of_leaks(columns: Mapping[str, Any], target: npt.NDArray[Any], state: Mapping[str, Any]) -> None:
    """A table's only column is meant to give the target."""
    if len(columns) < 2:
        return
    # Shuffled, since a file may be sorted by its target.
    rows = np.random.default_rng(0).permutation(len(target))[:_MOST_ROWS]
    classes, target = bool(state["classes"]), target[rows]
    if not classes:
        target = np.searchsorted(np.sort(target), target)
        columns = {name: values for name, values in columns.items() if state["kinds"][name]["type"] != "date"}
    if leaks := [name for name, values in columns.items() if _gives_away(values.take(rows), target, classes)]:
        subject = f"Column {listing(leaks)}" if len(leaks) == 1 else f"Each of the columns {listing(leaks)}"
        warn(
            f"{subject} gives the target away: it alone tells {state['target']!r} in nearly every row. "
            "If it is not known when a prediction is needed, the scores are too good: leave it out with --ignore."
        )


def _gives_away(values: Any, target: npt.NDArray[Any], classes: bool) -> bool:
    """Whether each row's target is that of its neighbour by this column. A quantity comes as its rank."""
    numeric = isinstance(values, np.ndarray)
    keys = np.nan_to_num(values, nan=np.inf) if numeric else np.asarray(values.dictionary_encode().indices)
    order = np.argsort(keys, kind="stable")
    keys, target = keys[order], target[order]
    same = keys[1:] == keys[:-1]
    distinct = 1 + np.count_nonzero(~same)
    ordered = numeric and distinct > FEW_VALUES
    steps = np.diff(target).astype(np.float64)[slice(None) if ordered else same]
    if len(steps) < max(_LEAST_EVIDENCE, len(target) / 2):
        return False
    if not classes:
        return bool(np.mean(steps**2) < _RANK_ERROR * 2 * target.var())
    shares = np.bincount(target) / len(target)
    by_chance, changes = len(steps) * (1 - np.sum(shares**2)), np.count_nonzero(steps)
    # Copies of a row agree with each other, whatever the column is.
    if ordered and changes > distinct / 10:
        return False
    borders = np.count_nonzero(shares) - 1 if ordered else 0
    return bool(by_chance >= _LEAST_EVIDENCE and changes - borders <= _CLASS_ERROR * by_chance)


def warn_of_ids(numbers: Mapping[str, Floats]) -> None:
    if ids := [name for name, values in numbers.items() if _ID_NAME.search(words_of(name)) and _are_labels(values)]:
        warn(
            f"Read as a quantity, but named like an id: {listing(ids)}. The model can learn ids by heart, and takes "
            "close ones to be alike. Give --group_column to score it on new ids, --categorical to learn each one, "
            "--ignore to leave it out, or --numeric if it is a quantity."
        )


def _are_labels(values: Floats) -> bool:
    present = values[~np.isnan(values)]
    distinct = np.unique(present)
    return bool(2 < len(distinct) < len(present) and (distinct == np.floor(distinct)).all())


def warn_of_codes(numbers: Mapping[str, Floats], missing: Sequence[str] | None) -> None:
    found = {name: codes for name, values in numbers.items() if (codes := _codes(values))}
    if not found:
        return
    codes = sorted({code for codes in found.values() for code in codes})
    share = max(np.isin(numbers[name], codes).mean() for name in found)
    words = [f"{code:.12g}" for code in codes]
    warn(
        f"{' or '.join(words)} looks like a missing-value code in {listing(found)}: it lies far from all other values, "
        f"in {'up to ' * (len(found) > 1)}{100 * share:.2g}% of the rows, and is read as a real value. If it means "
        f"no value, give --missing={','.join([*(missing or ()), *words])}, and add any words for that, such as NA. "
        "If it is real, name the column in --numeric."
    )


def _codes(values: Floats) -> list[float]:
    """The lowest and the highest values, if they look like codes, repeat, and stand apart."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    for low in range(_run_of(_LOW_CODE, distinct), -1, -1):
        for high in range(_run_of(_HIGH_CODE, distinct[::-1]), -1, -1):
            end = len(distinct) - high
            real = distinct[low:end]
            if len(real) < 4 or not low + high:
                continue
            below = not low or _far_below(distinct[low - 1], counts[:low].sum(), real, counts.sum())
            above = not high or _far_above(distinct[end], counts[end:].sum(), real, counts.sum())
            if below and above:
                return [*distinct[:low].tolist(), *distinct[end:].tolist()]
    return []


def _run_of(pattern: re.Pattern[str], distinct: Floats) -> int:
    matches = [bool(pattern.fullmatch(f"{value:.7g}")) for value in distinct[:_MOST_CODES]]
    return [*matches, False].index(False)


def _far_below(code: float, count: int, real: Floats, rows: int) -> bool:
    """Among values that are never negative, a negative one needs only a clear gap."""
    gap = real[0] - code
    signed = real[0] >= 0 and gap > 5 * np.median(np.diff(real)) and len(real) >= 10
    return bool(count >= 3 and (gap > 2 * np.ptp(real) or signed or _is_spike(gap, count / rows, real)))


def _far_above(code: float, count: int, real: Floats, rows: int) -> bool:
    """A long tail may end in a cap such as 99999, and prices often end in 9."""
    prices = np.mean(np.floor(real) % 10 == 9) > 0.5
    gap = code - real[-1]
    return bool(count >= 3 and not prices and (gap > 3 * np.ptp(real) or _is_spike(gap, count / rows, real)))


def _is_spike(gap: float, share: float, real: Floats) -> bool:
    """A common value that stands alone, beside many that lie close together."""
    return bool(share >= 0.02 and len(real) >= 30 and gap > max(3 * np.diff(real).max(), np.ptp(real) / 5))


def warn_of_time_order(dates: Mapping[str, Floats]) -> None:
    """For a table whose validation rows are drawn at random."""
    if name := next((name for name, seconds in dates.items() if in_time_order(seconds)), None):
        warn(
            f"The rows are in time order by {name!r}, but validation rows are drawn at random, so its scores may be "
            f"far better than on later rows. To validate on the latest rows, give --time_column {name!r}."
        )


def in_time_order(seconds: Floats) -> bool:
    """Rising or falling, and perhaps starting over now and then, as for each shop."""
    steps = np.diff(seconds[~np.isnan(seconds)])
    rises = steps[steps != 0] > 0
    # Half of the steps rise in a shuffled table, and three quarters where each shop has four dates.
    return len(rises) >= 10 and abs(rises.mean() - 0.5) >= (0.24 if len(rises) >= 30 else 0.399)
