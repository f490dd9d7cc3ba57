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
from wellcar.data.tables.cells import Flags, as_array, as_numbers, as_text, floats
from wellcar.data.tables.names import find_column, find_target, listing
from wellcar.data.tables.origin import origin
from wellcar.data.tables.reader import read_table
from wellcar.job.channel import Channel
from wellcar.tasks.labels import MAX_CLASSES, count_labels
from wellcar.tasks.tabular import features, pitfalls, spool
from wellcar.tasks.tabular.columns import CATEGORY, Kind, fit_target, infer_kind, numeric_kind
from wellcar.tasks.tabular.encoding import parsed_batch, spelling_of, split_rows
from wellcar.tasks.tabular.selection import find_candidates, fit_features, named, say_columns
from wellcar.tasks.tabular.settings import TabularSettings
from wellcar.tasks.tabular.spool import in_threads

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
    candidates = find_candidates(state, settings)
    counts: Counter[str] = Counter()
    doubts: dict[str, str] = {}
    spool.write_batches(folder, _survey(head, batches, candidates, state, settings, counts, doubts))
    state |= fit_target(state["target"], counts, settings)
    split = split_rows(folder, state, settings, hold_out)
    training = split.labelled.copy()
    training[split.labelled] = ~split.held
    _describe_target(state, split.target[~split.held], split.held)
    most = max(1000, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(1, len(candidates))))
    chosen = training & _coin_tosses(len(training), most / state["data"]["rows"], settings.seed)
    sample, target = _sample(folder, chosen, state["kinds"], settings), split.target[chosen[split.labelled]]
    fit_features(state, candidates, sample, target, settings, len(chosen))
    say_columns(state, doubts)
    _warn_of_pitfalls(state, sample, target, settings)
    if split.held.any() and not (settings.time_column or settings.group_column):
        pitfalls.warn_of_time_order(_of_kind("date", state, sample))
    return state


def _warn_of_pitfalls(
    state: Mapping[str, Any], sample: Mapping[str, Any], target: Any, settings: TabularSettings
) -> None:
    numbers, meant = _of_kind("number", state, sample), named(state, settings, "numeric")
    pitfalls.warn_of_leaks({name: sample[name] for name in state["kinds"]}, target, state)
    pitfalls.warn_of_ids(_without(numbers, meant))
    amounts = as_numbers(pa.array(state["classes"]))[0][target] if state["classes"] else target
    pitfalls.warn_of_codes(_without({state["target"]: amounts, **numbers}, meant), settings.missing)


def _without(columns: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: values for name, values in columns.items() if name not in names}


def _of_kind(kind: str, state: Mapping[str, Any], sample: Mapping[str, Any]) -> dict[str, Any]:
    return {name: sample[name] for name, found in state["kinds"].items() if found["type"] == kind}


def _head(batches: Iterator[pa.Table]) -> list[pa.Table]:
    head, rows = [], 0
    for batch in batches:
        head.append(batch)
        rows += len(batch)
        if rows >= min(_HEAD_ROWS, _SAMPLE_CELLS // batch.num_columns):
            break
    return head


def _survey(
    head: list[pa.Table],
    rest: Iterable[pa.Table],
    candidates: list[str],
    state: dict[str, Any],
    settings: TabularSettings,
    counts: Counter[str],
    doubts: dict[str, str],
) -> Iterator[pa.Table]:
    """Parse each batch, filling in `state["kinds"]` as columns show their first values, and `counts` of labels."""
    kinds, spelling, numeric = state["kinds"], spelling_of(state, settings), named(state, settings, "numeric")
    wanted = [*candidates, *filter(None, [state["data"]["time_column"]])]
    kinds.update(dict.fromkeys(sorted(named(state, settings, "categorical") & set(wanted)), CATEGORY))

    def infer(tables: list[pa.Table], rows: int | None) -> None:
        for name in (name for name in wanted if name not in kinds):
            text = pa.concat_arrays([as_text(table[name][:rows]) for table in tables])[:rows]
            if name in numeric:
                kinds[name] = numeric_kind(text, spelling.missing)
            elif kind := infer_kind(name, text, spelling.missing, doubts):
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
