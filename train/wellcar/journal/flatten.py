"""Turn nested values into flat names, as trackers and tables want them."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten(values: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    """`{"a": {"b": 1}}` is `{"a.b": 1}`. If that name is taken, the later one gets a number."""
    flat: dict[str, Any] = {}
    for name, value in _leaves(values, "", separator):
        free, number = name, 1
        while free in flat:
            number += 1
            free = f"{name}_{number}"
        flat[free] = value
    return flat


def _leaves(values: Mapping[Any, Any], prefix: str, separator: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}{separator}", separator)
        else:
            yield f"{prefix}{name}", value
