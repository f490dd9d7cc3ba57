"""What the report says of ranks that are much slower than the others."""

from collections.abc import Iterable

from wellcar.journal.events import Event


def slow_ranks(events: Iterable[Event]) -> list[str]:
    """A message for each slow rank among a journal's events. If several starts found the same, the last counts."""
    latest = {(item["rank"], item["part"]): item["message"] for item in events if item["kind"] == "slow_rank"}
    return [latest[key] for key in sorted(latest)]
