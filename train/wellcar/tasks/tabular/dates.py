"""Turn dates into the network's numbers, so that a date outside training's range does no harm."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from wellcar.data.tables.cells import Floats
from wellcar.data.tables.names import name_key
from wellcar.tasks.tabular.backtest import CYCLES, LEVEL_PIECES, lasting_uses, quantiles
from wellcar.tasks.tabular.features import Number, fit_number

# How far a trend is continued, in lengths of training's range. The longest backtest goes as far.
_REACH = 1.0


def fit_date(
    column: str, seconds: Floats, others: Mapping[str, Any], response: Floats, bins: int, interpolate: bool
) -> list[Number]:
    """`others` are the columns that are not dates. To `interpolate` is to learn the course of training's own period."""
    numbers = []
    for use in lasting_uses(seconds, others.values(), response):
        if number := fit_number(column, use if use in CYCLES else "time", seconds, response, bins):
            numbers.append(number if use in CYCLES else _carried_forward(number, seconds, use))
    if not numbers and np.isnan(seconds).any() and (number := fit_number(column, "time", seconds, response, 1)):
        # That a date is missing can tell something, and the time below cannot show it: it is often hidden.
        numbers.append(number | {"limits": [0, 0]})
    if interpolate and (number := fit_number(column, "time", seconds, response, bins)):
        numbers.append(number | {"known": [number["edges"][0] - 1e-4, number["edges"][-1] + 1e-4], "gaps": True})
    return numbers


def fit_intervals(columns: Mapping[str, Floats], response: Floats, bins: int) -> Iterator[Number]:
    """The time between two dates that move together, such as a booking and its arrival. It holds in any year."""
    names = sorted(columns, key=lambda name: np.nanmean(columns[name]))
    for first, second in itertools.pairwise(names):
        between = columns[second] - columns[first]
        both = ~np.isnan(between)
        together = both.any() and between[both].std() < min(columns[name][both].std() for name in (first, second))
        if together and (number := fit_number(second, "interval", between, response, bins)):
            yield number | {"since": first}


def widened(numbers: Iterable[Number], ranges: Mapping[str, list[float]]) -> Iterator[Number]:
    """For a warm start, whose dates would otherwise all be out of range. `ranges` are of the new data, in seconds."""
    spans = {name_key(name): np.array(span) for name, span in ranges.items()}
    for number in numbers:
        if (span := spans.get(name_key(number["column"]))) is not None:
            span = (span - number["center"]) / number["scale"]
            if "known" in number:
                number = number | {"known": _covering(number["known"], span, 1e-4)}
            elif "limits" in number and np.ptp(number["limits"]):
                number = number | {"limits": _covering(number["limits"], span, _reach(number["edges"]))}
        yield number


def _covering(bounds: list[float], span: Floats, margin: float) -> list[float]:
    return [min(bounds[0], float(span[0]) - margin), max(bounds[1], float(span[1]) + margin)]


def use_of(number: Number) -> str:
    """In words, for the log and the report."""
    if "since" in number:
        return f"the time since {number['since']!r}"
    if number["part"] != "time":
        return str(number["part"]).replace("_", " ")
    if "known" in number:
        return "the time within training's range"
    if "limits" not in number:
        return "the time"
    low, high = number["limits"]
    if low == high:
        return "whether it is missing"
    return "the trend" if _reach(number["edges"]) else "the latest level"


def _carried_forward(number: Number, seconds: Floats, use: str) -> Number:
    """A trend is one straight line that goes on. A level is a few long pieces, and stays where they end."""
    scaled = (seconds[~np.isnan(seconds)] - number["center"]) / number["scale"]
    edges = np.unique(quantiles(scaled, 1 if use == "trend" else LEVEL_PIECES).round(5)).tolist()
    return {**number, "edges": edges, "peaks": [], "limits": [edges[0] - _reach(edges), edges[-1] + _reach(edges)]}


def _reach(edges: list[float]) -> float:
    return _REACH * (edges[1] - edges[0]) if len(edges) == 2 else 0
