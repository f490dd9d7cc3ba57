"""Work out a tabular task's state from the training channel, reading its files once."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from wellcar.base.console import say, warn
from wellcar.base.errors import UserError
from wellcar.data.tables.cells import Flags, Floats, as_array, as_text, find_unit, floats
from wellcar.data.tables.names import find_column, find_target, listing
from wellcar.data.tables.origin import origin
from wellcar.data.tables.reader import read_table
from wellcar.job.channel import Channel
from wellcar.tasks.labels import MAX_CLASSES, count_labels
from wellcar.tasks.tabular import features, spool
from wellcar.tasks.tabular.columns import CATEGORY, Kind, fit_target, infer_kind
from wellcar.tasks.tabular.encoding import parsed_batch, spelling_of, split_rows
from wellcar.tasks.tabular.features import response_of
from wellcar.tasks.tabular.settings import TabularSettings
from wellcar.tasks.tabular.spool import in_threads

_BINS = 48
_ALL_BINS = 2048
_HEAD_ROWS = 5000
_SAMPLE_ROWS = 100_000
_SAMPLE_CELLS = 5_000_000


def fit_table(train: Channel, settings: TabularSettings, folder: Path, hold_out: bool) -> dict[str, Any]:
    """Leaves the parsed batches in `folder`."""
    batches = read_table(train, target=settings.target, settings=settings)
    head = _head(batches)
    names, source = head[0].column_names, origin(head[0])
    if not source.header:
        say(f"{source.file} has no header, so its columns are 0 to {len(names) - 1}. --header true overrides that.")
    if source.decimal == "comma" and settings.decimal is None:
        say(f"{source.file} has decimal commas. --decimal point overrides that.")
    if source.day_first is not None and settings.day_first is None:
        say(f"{source.file} has dates with the {'day' if source.day_first else 'month'} first. See --day_first.")
    state: dict[str, Any] = {"columns": names, "target": find_target(head[0], settings.target)}
    # A warm start keeps the rest of the state, and replaces `data`.
    state |= {"kinds": {}, "data": {"decimal": source.decimal, "day_first": source.day_first}}
    for setting in ("time_column", "group_column"):
        state["data"][setting] = (wanted := getattr(settings, setting)) and find_column(names, wanted, setting)
    candidates = _candidates(state, settings)
    counts: Counter[str] = Counter()
    spool.write_batches(folder, _survey(head, batches, candidates, state, settings, counts))
    state |= fit_target(state["target"], counts, settings)
    split = split_rows(folder, state, settings, hold_out)
    training = split.labelled.copy()
    training[split.labelled] = ~split.held
    _describe_target(state, split.target[~split.held], split.held)
    most = max(1000, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(1, len(candidates))))
    chosen = training & _coin_tosses(len(training), most / state["data"]["rows"], settings.seed)
    response = response_of(split.target[chosen[split.labelled]], bool(state["classes"]))
    _fit_features(state, candidates, _sample(folder, chosen, state["kinds"], settings), response, settings, len(chosen))
    return state


def _head(batches: Iterator[pa.Table]) -> list[pa.Table]:
    head, rows = [], 0
    for batch in batches:
        head.append(batch)
        rows += len(batch)
        if rows >= min(_HEAD_ROWS, _SAMPLE_CELLS // batch.num_columns):
            break
    return head


def _named(state: Mapping[str, Any], settings: TabularSettings, setting: str) -> set[str]:
    return {find_column(state["columns"], name, setting) for name in getattr(settings, setting) or ()}


def _candidates(state: Mapping[str, Any], settings: TabularSettings) -> list[str]:
    if state["target"] in (
        state["data"]["time_column"],
        state["data"]["group_column"],
        *_named(state, settings, "features"),
    ):
        raise UserError(f"The target {state['target']!r} cannot also be in features, time_column or group_column.")
    if both := _named(state, settings, "numeric") & _named(state, settings, "categorical"):
        raise UserError(f"Settings numeric and categorical both name {listing(sorted(both))}. Keep one.")
    chosen = _named(state, settings, "features") or set(state["columns"]) - {
        state["target"],
        state["data"]["group_column"],
    }
    chosen -= _named(state, settings, "ignore")
    return [name for name in state["columns"] if name in chosen]


def _survey(
    head: list[pa.Table],
    rest: Iterable[pa.Table],
    candidates: list[str],
    state: dict[str, Any],
    settings: TabularSettings,
    counts: Counter[str],
) -> Iterator[pa.Table]:
    """Parse each batch, filling in `state["kinds"]` as columns show their first values, and `counts` of labels."""
    kinds, spelling, numeric = state["kinds"], spelling_of(state, settings), _named(state, settings, "numeric")
    wanted = [*candidates, *filter(None, [state["data"]["time_column"]])]
    kinds.update(dict.fromkeys(sorted(_named(state, settings, "categorical") & set(wanted)), CATEGORY))

    def infer(tables: list[pa.Table], rows: int | None) -> None:
        for name in (name for name in wanted if name not in kinds):
            text = pa.concat_arrays([as_text(table[name][:rows]) for table in tables])[:rows]
            if name in numeric:
                kinds[name] = Kind(type="number", unit=find_unit(text))
            elif kind := infer_kind(name, text, spelling.missing):
                kinds[name] = kind

    def with_kinds(batch: pa.Table) -> tuple[pa.Table, dict[str, Any]]:
        infer([batch], None)
        return batch, {**state, "kinds": dict(kinds)}

    infer(head, _HEAD_ROWS)
    batches = map(with_kinds, itertools.chain((head.pop(0) for _ in range(len(head))), rest))
    for batch in in_threads(lambda item: parsed_batch(item[0], item[1], spelling), batches):
        if len(counts) <= MAX_CLASSES + 1:
            counts.update(count_labels(batch[state["target"]], spelling.missing))
        yield batch


def _describe_target(state: dict[str, Any], target: Any, held: Flags) -> None:
    """`target` is that of the training rows alone."""
    state["data"]["rows"] = len(target)
    if classes := state["classes"]:
        state["class_counts"] = np.bincount(target, minlength=len(classes)).tolist()
        positive = f" The positive class is {state['positive_class']!r}." if state["positive_class"] else ""
        say(f"Classification of {state['target']!r} into {len(classes):,} classes: {listing(classes)}.{positive}")
        if all(label.lstrip("-").replace(".", "").isdigit() for label in classes) and len(classes) > 2:
            say("If those numbers are amounts or scores, give --problem regression.")
        if absent := [label for label, count in zip(classes, state["class_counts"], strict=True) if not count]:
            warn(f"Only held-out rows have these labels, so training never sees them: {listing(absent)}.")
        if len(classes) - len(absent) < 2:
            raise UserError("The split leaves one class only for training. Split by another column, or add rows.")
    else:
        state |= {"target_mean": float(target.mean()), "target_scale": float(target.std()) or 1.0}
        state["data"]["target_mean"] = state["target_mean"]
        span = f"from {target.min():g} to {target.max():g}"
        say(f"Regression of {state['target']!r}, {span}. If those numbers are codes, give --problem classification.")
    how = "at random, a like share of each class" if classes else "at random"
    if state["data"]["time_column"] or state["data"]["group_column"]:
        how = (
            f"the latest by {state['data']['time_column']!r}"
            if state["data"]["time_column"]
            else f"by {state['data']['group_column']!r}"
        )
    if held.any():
        say(f"{len(target):,} rows to train on, and {held.sum():,} held out for validation: {how}.")


def _coin_tosses(count: int, chance: float, seed: int) -> Flags:
    # Another seed than the split's, and two bytes a row.
    return np.asarray(
        np.random.RandomState([seed, 1]).randint(1 << 16, size=count, dtype=np.uint16) < chance * (1 << 16)
    )


def _sample(folder: Path, rows: Flags, kinds: Mapping[str, Kind], settings: TabularSettings) -> dict[str, Any]:
    """Numbers as floats, and categories as text."""
    start = 0
    parts: dict[str, list[Any]] = {name: [] for name in kinds}
    for batch in spool.read_batches(folder):
        chosen = pa.array(np.flatnonzero(rows[start : start + len(batch)]))
        start += len(batch)
        present = set(batch.column_names)
        for name, kind in kinds.items():
            column = as_array(batch[name]).take(chosen) if name in present else pa.nulls(len(chosen))
            parts[name].append(as_text(column) if kind["type"] == "category" else floats(column))
    return {
        name: features.category_text(pa.concat_arrays(parts.pop(name)), settings.missing)
        if kind["type"] == "category"
        else np.concatenate(parts.pop(name))
        for name, kind in kinds.items()
    }


def _fit_features(
    state: dict[str, Any],
    candidates: list[str],
    sample: Mapping[str, Any],
    response: Floats,
    settings: TabularSettings,
    rows: int,
) -> None:
    kinds, numbers, categories = state["kinds"], [], []
    forced = {name for setting in ("features", "categorical", "numeric") for name in _named(state, settings, setting)}
    bins = settings.bins or max(1, min(_BINS, _ALL_BINS // max(1, len(candidates))))
    told: dict[str, list[str]] = {}
    for name in candidates:
        kind, values = kinds[name]["type"] if name in kinds else None, sample.get(name, ())
        first = name == state["columns"][0] and len(candidates) > 1
        if kind is None:
            fate = "Left out as empty"
        elif name == state["data"]["time_column"] and kind == "number" and name not in forced:
            fate = "Left out as the time column"
        elif kind != "date" and name not in forced and features.looks_like_id(name, values, first, rows):
            fate = "Left out as ids or free text (--features, --categorical or --numeric keeps one)"
        elif kind == "category":
            category = features.fit_category(name, values)
            varies = len(values.unique()) > 1
            categories += [category] if varies else []
            fate = "Categories" if varies else "Left out as constant"
        else:
            # A split by time puts every later moment beyond what training saw, so only the calendar can help.
            parts = features.DATE_PARTS[name == state["data"]["time_column"] :] if kind == "date" else (None,)
            fitted = [number for part in parts if (number := features.fit_number(name, part, values, response, bins))]
            numbers += fitted
            fate = "Left out as constant" if not fitted else "Dates" if kind == "date" else "Numbers"
        told.setdefault(fate, []).append(name)
    for fate in sorted(told, key=lambda fate: (fate.startswith("Left"), fate)):
        say(f"{fate}: {listing(told[fate], 30)}.")
    if not numbers and not categories:
        reasons = "".join(f" {fate}: {listing(names)}." for fate, names in told.items())
        raise UserError(
            f"No column is left to learn {state['target']!r} from.{reasons} For free text, use --task text."
        )
    used = {feature["column"] for feature in (*numbers, *categories)}
    gaps = {number["column"] for number in numbers if number["gaps"]}
    gaps |= {category["column"] for category in categories if "" in category["values"]}
    if gaps:
        say(f"With missing or infinite values: {listing((name for name in candidates if name in gaps), 30)}.")
    state["numbers"], state["categories"] = features.in_content_order(numbers), features.in_content_order(categories)
    state["data"]["time_kind"] = kinds.get(state["data"]["time_column"])
    state["kinds"] = {name: kinds[name] for name in candidates if name in used}
    state["gaps"] = sorted(gaps)
