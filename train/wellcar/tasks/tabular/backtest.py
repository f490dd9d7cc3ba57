"""Which of a date's cycles and trends hold beyond the rows that they were learned from."""

import heapq
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from wellcar.data.tables.cells import Floats
from wellcar.tasks.tabular.features import date_part

_DAY = 86_400
# Each calendar part's cycle in seconds, and after how many cycles it is used without a backtest.
CYCLES = {
    "hour": (_DAY, 3),
    "weekday": (7 * _DAY, 3),
    "day_of_month": (30.4 * _DAY, 24),
    "day_of_year": (365 * _DAY, 3),
}
# A backtest fits on this share of the rows, the earliest, and predicts the rest.
_ORIGINS = (1 / 2, 2 / 3, 5 / 6)
_LEAST_CYCLES = 1.25
_LEAST_GAIN = 0.02
_LEAST_ROWS = 30
_MOST_ROWS = 10_000
_MOST_COLUMNS = 32
_PIECES = 12
LEVEL_PIECES = 4
# From eleven months on, seasons are trusted if a yearly wave explains this share of what the other columns leave.
_NEARLY_A_YEAR, _LEAST_WAVE = 0.91, 0.1
_FORTNIGHT = 14 / 365


def lasting_uses(seconds: Floats, others: Iterable[Any], response: Floats) -> list[str]:
    """Calendar parts, and `trend` or `level`."""
    rows = np.flatnonzero(~np.isnan(seconds))
    rows = rows[np.argsort(seconds[rows], kind="stable")]
    cycles = {part: _cycles_seen(seconds[rows], part) for part in CYCLES}
    sure = [part for part, seen in cycles.items() if seen >= CYCLES[part][1]]
    doubtful = [part for part, seen in cycles.items() if _LEAST_CYCLES <= seen < CYCLES[part][1]]
    if len(rows) < _LEAST_ROWS:
        return sure
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    seconds, response = seconds[rows], response[rows]
    blocks = (_block(values.take(rows)) for values in others)
    given = heapq.nlargest(_MOST_COLUMNS, blocks, key=lambda block: _strength(block, response))
    given += [_block(date_part(seconds, part)) for part in sure]
    offered = {part: _block(date_part(seconds, part)) for part in doubtful}
    inputs = np.hstack([np.zeros((len(rows), 0)), *given])
    passed = _backtest(seconds, inputs, offered, response)
    # A backtest cannot find seasons in one year, since few of its days come round again. It takes them for a level.
    untested = "day_of_year" not in doubtful or not {"day_of_year", "trend", "level"} & set(passed)
    if untested and _has_seasons(seconds, inputs, response):
        return [*sure, *(use for use in passed if use in CYCLES), "day_of_year"]
    return [*sure, *passed]


def _has_seasons(seconds: Floats, given: Floats, response: Floats) -> bool:
    """Whether a yearly wave explains much, and the first year ends about where it began, as no step or trend does."""
    years = (seconds - seconds[0]) / CYCLES["day_of_year"][0]
    if not _NEARLY_A_YEAR <= years[-1] < CYCLES["day_of_year"][1]:
        return False
    left = _residuals(given, response)
    after = _residuals(np.column_stack([np.sin(2 * np.pi * years), np.cos(2 * np.pi * years)]), left)
    wave = np.mean(left**2) - np.mean(after**2)
    end = years[years <= 1][-1]
    change = left[years < _FORTNIGHT].mean(0) - left[(years > end - _FORTNIGHT) & (years <= end)].mean(0)
    # Among few rows, any wave explains something.
    enough = max(_LEAST_WAVE, 12 / len(years)) * np.mean(left**2)
    return bool(wave > enough and np.mean(change**2) < 1.5 * wave)


def _residuals(inputs: Floats, response: Floats) -> Floats:
    inputs, wanted = inputs - inputs.mean(0), response - response.mean(0)
    return np.asarray(wanted - inputs @ np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ wanted))


def _cycles_seen(seconds: Floats, part: str) -> float:
    """0 unless the part varies within two of its cycles. The weekday of a monthly date only names the month."""
    length = CYCLES[part][0]
    cycle = seconds // length
    varies = (np.diff(cycle) == 0) & (np.diff(date_part(seconds, part)) != 0)
    return float(np.ptp(seconds) / length) if len(np.unique(cycle[1:][varies])) >= 2 else 0


def _backtest(seconds: Floats, given: Floats, offered: Mapping[str, Floats], response: Floats) -> tuple[str, ...]:
    """The uses with which a linear model of earlier rows best predicts later ones. `seconds` are in order."""
    calendars = [parts for count in range(len(offered) + 1) for parts in itertools.combinations(offered, count)]
    choices = [(*parts, *time) for time in ((), ("trend",), ("level",)) for parts in calendars]
    starts = {int(np.searchsorted(seconds, seconds[int(origin * len(seconds))])) for origin in _ORIGINS}
    starts = {start for start in starts if seconds[0] < seconds[max(0, start - 1)]}
    if not starts:
        return ()
    errors = np.array([_errors(seconds, given, offered, response, start, choices) for start in sorted(starts)])
    # Each use must earn its place, and at most origins, since one lucky stretch proves nothing.
    costs = (errors + 1e-9) / (1 - _LEAST_GAIN) ** np.array([len(choice) for choice in choices])
    steady = (costs <= costs[:, :1]).mean(0) > 0.5
    return choices[int(np.where(steady, np.log(costs).sum(0), np.inf).argmin())]


def _errors(
    seconds: Floats,
    given: Floats,
    offered: Mapping[str, Floats],
    response: Floats,
    start: int,
    choices: list[tuple[str, ...]],
) -> list[float]:
    """For each choice, the squared error from row `start` on of a ridge regression on the rows before it."""
    past = seconds[:start]
    trend = (seconds[:, None] - past.mean()) / past.std()
    blocks = {"given": given, **offered, "trend": trend, "level": _ramps(seconds, quantiles(past, LEVEL_PIECES))}
    owner = np.repeat(list(blocks), [block.shape[1] for block in blocks.values()])
    inputs = np.hstack(list(blocks.values()))
    inputs -= inputs[:start].mean(0)
    wanted = response - response[:start].mean(0)
    gram = inputs[:start].T @ inputs[:start] + np.eye(len(owner))
    moments = inputs[:start].T @ wanted[:start]
    errors = []
    for choice in choices:
        used = np.isin(owner, ["given", *choice])
        weights = np.zeros_like(moments)
        weights[used] = np.linalg.solve(gram[np.ix_(used, used)], moments[used])
        errors.append(float(np.mean((inputs[start:] @ weights - wanted[start:]) ** 2)))
    return errors


def _block(values: Any) -> Floats:
    """One column as a linear model's inputs: pieces of a number, or flags for the commonest categories."""
    if not isinstance(values, np.ndarray):
        codes = np.asarray(values.dictionary_encode().indices)
        return np.asarray(codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:_PIECES], np.float64)
    gaps = np.isnan(values)
    edges = quantiles(values[~gaps], min(_PIECES, 1 + len(values) // _LEAST_ROWS)) if not gaps.all() else np.zeros(1)
    return np.column_stack([np.nan_to_num(_ramps(values, edges)), gaps])


def quantiles(values: Floats, pieces: int) -> Floats:
    return np.unique(np.quantile(values, np.linspace(0, 1, pieces + 1), method="nearest"))


def _ramps(values: Floats, edges: Floats) -> Floats:
    return np.asarray(np.clip((values[:, None] - edges[:-1]) / np.diff(edges), 0, 1))


def _strength(block: Floats, response: Floats) -> float:
    """The most of the response that one of the block's inputs explains."""
    block = block - block.mean(0)
    return float((((block.T @ response) ** 2).sum(1) / ((block**2).sum(0) + 1e-9)).max())
