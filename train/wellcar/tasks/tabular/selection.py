"""Decide which columns the model gets, fit their preprocessing, and tell what became of each."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from wellcar.base.console import say, warn
from wellcar.base.errors import UserError
from wellcar.data.tables.cells import Floats
from wellcar.data.tables.names import find_column, listing
from wellcar.journal import sections
from wellcar.journal.sections import Section
from wellcar.tasks.detect import is_prose
from wellcar.tasks.tabular import dates, features
from wellcar.tasks.tabular.settings import TabularSettings

_BINS = 48
_ALL_BINS = 2048
_SHOWN = 30
_HEADINGS = {"category": "Categories", "date": "Dates", "number": "Numbers"}
_KEEP = "(--features, --categorical or --numeric keeps one)"
_IDS = f"as ids {_KEEP}"
_TEXT = "as free text"


def named(state: Mapping[str, Any], settings: TabularSettings, setting: str) -> set[str]:
    return {find_column(state["columns"], name, setting) for name in getattr(settings, setting) or ()}


def find_candidates(state: Mapping[str, Any], settings: TabularSettings) -> list[str]:
    target, group, only = state["target"], state["data"]["group_column"], named(state, settings, "features")
    if target in (state["data"]["time_column"], group, *only):
        raise UserError(f"The target {target!r} cannot also be in features, time_column or group_column.")
    if both := named(state, settings, "numeric") & named(state, settings, "categorical"):
        raise UserError(f"Settings numeric and categorical both name {listing(sorted(both))}. Keep one.")
    chosen = (only or set(state["columns"]) - {target, group}) - named(state, settings, "ignore")
    return [name for name in state["columns"] if name in chosen]


def fit_features(
    state: dict[str, Any],
    candidates: list[str],
    sample: Mapping[str, Any],
    target: npt.NDArray[Any],
    settings: TabularSettings,
    rows: int,
) -> None:
    """`sample` and `target` are of the same few of the table's `rows`."""
    left_out = _of_no_use(state, candidates, sample, settings, rows)
    usable = {name: sample[name] for name in candidates if name not in left_out}
    bins = settings.bins or max(1, min(_BINS, _ALL_BINS // max(1, len(candidates))))
    dated = _dated(state, usable)
    response = features.response_of(target, bool(state["classes"]))
    numbers, categories = _fit(state, usable, named(state, settings, "numeric"), response, bins)
    numbers += dates.fit_intervals(dated, response, bins)
    used = {name for feature in (*numbers, *categories) for name in features.columns_of(feature)}
    for name in usable.keys() - used:
        varies = state["kinds"][name]["type"] == "date" and len(set(usable[name][:1000].tolist())) > 1
        left_out[name] = "as dates with no cycle or trend that carries forward" if varies else "as constant"
    reasons: dict[str, list[str]] = {}
    for name in filter(left_out.__contains__, candidates):
        reasons.setdefault(left_out[name], []).append(name)
    if not used:
        told = "".join(f" Left out {reason}: {listing(names)}." for reason, names in reasons.items())
        raise UserError(f"No column is left to learn {state['target']!r} from.{told} For free text, use --task text.")
    state["numbers"], state["categories"] = features.in_content_order(numbers), features.in_content_order(categories)
    state["data"] |= {"time_kind": state["kinds"].get(state["data"]["time_column"]), "left_out": reasons}
    state["kinds"] = {name: state["kinds"][name] for name in candidates if name in used}
    state["gaps"] = sorted(name for name in used if features.has_gaps(sample[name]))
    state["data"]["date_ranges"] = {
        name: [float(np.nanmin(values)), float(np.nanmax(values))] for name, values in dated.items()
    }
    if any(number.keys() & {"known", "limits", "since"} for number in numbers):
        state["model_format"] = 2


def _of_no_use(
    state: Mapping[str, Any], candidates: list[str], sample: Mapping[str, Any], settings: TabularSettings, rows: int
) -> dict[str, str]:
    """The columns to leave out whatever the target is, each with the reason."""
    forced = {name for setting in ("features", "categorical", "numeric") for name in named(state, settings, setting)}
    reasons = {}
    for name in candidates:
        first = name == state["columns"][0] and len(candidates) > 1
        if name not in state["kinds"]:
            reasons[name] = "as empty"
        elif name in forced or (kind := state["kinds"][name]["type"]) == "date":
            continue
        elif name == state["data"]["time_column"] and kind == "number":
            reasons[name] = "as the time column"
        elif features.looks_like_id(name, sample[name], first, rows):
            reasons[name] = _TEXT if kind == "category" and is_prose(sample[name][:500].to_pylist()) else _IDS
    return reasons


def _dated(state: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Floats]:
    found = {name: values for name, values in columns.items() if state["kinds"][name]["type"] == "date"}
    return {name: values for name, values in found.items() if not np.isnan(values).all()}


def _fit(
    state: Mapping[str, Any], columns: Mapping[str, Any], numeric: set[str], response: Floats, bins: int
) -> tuple[list[features.Number], list[features.Category]]:
    numbers, categories = [], []
    undated = {name: values for name, values in columns.items() if state["kinds"][name]["type"] != "date"}
    for name, values in columns.items():
        if name not in undated and name not in numeric:
            # A split by time puts every scored moment beyond what training saw. A sole column must give something.
            interpolate = name != state["data"]["time_column"] or len(columns) == 1
            numbers += dates.fit_date(name, values, undated, response, bins, interpolate)
        elif state["kinds"][name]["type"] == "category":
            categories += [features.fit_category(name, values)] if len(values.unique()) > 1 else []
        elif number := features.fit_number(name, None if name in undated else "time", values, response, bins):
            numbers.append(number)
    return numbers, categories


def say_columns(state: Mapping[str, Any], doubts: Mapping[str, str]) -> None:
    """`doubts` say why a column that is mostly digits was not read as numbers."""
    reasons = state["data"]["left_out"]
    for name, doubt in doubts.items():
        if name in state["kinds"]:
            say(f"Column {name!r} is read as categories, as it has {doubt}.")
        elif name in reasons.get(_IDS, ()):
            say(f"Column {name!r} is not read as numbers, as it has {doubt}.")
    for heading, names in (*_used(state), *_left_out(state, [])):
        say(f"{heading}: {names}.")
    if gaps := set(state["gaps"]):
        say(f"With missing or infinite values: {listing(filter(gaps.__contains__, state['kinds']), _SHOWN)}.")
    if texts := reasons.get(_TEXT):
        warn(
            f"The model does not read the free text in {listing(texts)}. To learn from it, give --task text. "
            "--ignore leaves it out without this warning."
        )


def describe_columns(state: Mapping[str, Any]) -> Section:
    """A state from the first release lacks the reasons, and a warm start's has those of the new data."""
    told = {state["target"], *state["kinds"]}.union(*state["data"].get("left_out", {}).values())
    others = [name for name in state["columns"] if name not in told]
    return sections.table("Columns", [], [("Target", repr(state["target"])), *_used(state), *_left_out(state, others)])


def _used(state: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for kind, heading in _HEADINGS.items():
        if names := [name for name in state["kinds"] if state["kinds"][name]["type"] == kind]:
            rows.append((heading, listing(names, _SHOWN)))
    uses: dict[str, list[str]] = {}
    for number in state["numbers"]:
        if number["part"]:
            uses.setdefault(number["column"], []).append(dates.use_of(number))
    return rows + [(f"Taken from {listing([name])}", ", ".join(sorted(uses[name]))) for name in sorted(uses)[:_SHOWN]]


def _left_out(state: Mapping[str, Any], others: list[str]) -> list[tuple[str, str]]:
    reasons = dict(sorted(state["data"].get("left_out", {}).items()))
    group = [name for name in others if name == state["data"]["group_column"]]
    reasons["as the group column"] = group
    reasons["by the settings" if "left_out" in state["data"] else "when the job began"] = [
        name for name in others if name not in group
    ]
    unused = {reason: [name for name in names if name not in state["kinds"]] for reason, names in reasons.items()}
    return [(f"Left out {reason}", listing(names, _SHOWN)) for reason, names in unused.items() if names]
