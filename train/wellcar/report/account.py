"""Where a run's time went, over all its starts."""

from collections import Counter
from collections.abc import Mapping

from wellcar.report.summary import Summary

_ORDER = ("training", "script", "start-up", "data", "evaluation", "saving", "recovery", "work done twice")
# The library has no supervisor to look at the clock, so the loop's own sums serve.
_LOOPS = {"compute": "training", "checkpoint": "saving"}


def account(summary: Summary) -> dict[str, float]:
    """The seconds of each share that has any. The last, `other`, is what no record covers."""
    records: list[Mapping[str, float]] = list(summary.clocks.values())
    totals: Counter[str] = Counter()
    for record in records or [{_LOOPS.get(name, name): value for name, value in summary.seconds.items()}]:
        totals.update(record)
    seconds = {name: float(totals[name]) for name in dict.fromkeys([*_ORDER, *totals]) if totals[name] > 0}
    rest = "other" if records else "start-up and other"
    return seconds and seconds | {rest: max(0.0, summary.duration - sum(seconds.values()))}
