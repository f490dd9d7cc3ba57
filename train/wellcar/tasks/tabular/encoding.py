"""Turn a channel into memory-mapped arrays, and raw rows into the network's inputs, given the fitted state."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from wellcar.base.console import warn
from wellcar.base.errors import UserError
from wellcar.data.tables.cells import Flags, as_array, floats
from wellcar.data.tables.names import align, listing
from wellcar.data.tables.origin import origin, place
from wellcar.data.tables.reader import read_table
from wellcar.job.channel import Channel
from wellcar.tasks.labels import check_labels, count_labels
from wellcar.tasks.splits import hold_out
from wellcar.tasks.tabular import features, spool
from wellcar.tasks.tabular.columns import Spelling, parse, read_target
from wellcar.tasks.tabular.settings import TabularSettings
from wellcar.tasks.tabular.spool import in_threads

State = Mapping[str, Any]


@dataclass(frozen=True)
class Split:
    labelled: Flags
    """Of all rows."""
    held: Flags
    """Of the labelled rows, as is `target`."""
    target: npt.NDArray[Any]


def spelling_of(state: State, settings: TabularSettings) -> Spelling:
    return Spelling(state["data"]["decimal"], state["data"]["day_first"], settings.missing)


def encode_rows(rows: pa.Table, state: State, settings: TabularSettings, warned: set[str]) -> spool.Columns:
    """Unknown categories and dates are named once for each column, which then joins `warned`."""
    rows = _with_columns(align(rows, state["columns"]), state["kinds"], state)
    parsed = parse(rows, state["kinds"], spelling_of(state, settings))
    arrays = features.encode(parsed, state, settings.missing)
    for category, unknown in zip(state["categories"], (arrays["categories"] == 0).T, strict=True):
        if (name := category["column"]) not in warned and unknown.any():
            warned.add(name)
            values = features.category_text(parsed[name].filter(unknown), settings.missing).unique().to_pylist()
            warn(f"Column {name!r} has values that were rare or absent in training: {listing(values, 5)}.")
    for index, number in enumerate(state["numbers"]):
        if "known" not in number or (name := number["column"]) in warned:
            continue
        (low, high), values = number["known"], arrays["numbers"][:, index]
        margin = (high - low) / 100
        if ((values < low - margin) | (values > high + margin)).any():
            warned.add(name)
            warn(
                f"Column {name!r} has dates outside training's range, where only cycles and trends count. That suits "
                f"the time of an event. For a fact such as a birth date, train with --numeric {name!r}."
            )
    return arrays


def parsed_batch(batch: pa.Table, state: State, spelling: Spelling, splitting: bool = True) -> pa.Table:
    """The features parsed, beside the target as it came and whatever the split needs."""
    kinds, kept = dict(state["kinds"]), [state["target"]]
    if splitting and state["data"].get("time_kind"):
        kinds[state["data"]["time_column"]] = state["data"]["time_kind"]
    if splitting and state["data"]["group_column"]:
        kept.append(state["data"]["group_column"])
    batch = _with_columns(align(batch, [*kinds, *kept]), [*kinds, *kept], state)
    columns = {name: batch[name] for name in kept} | parse(batch, kinds, spelling)
    return pa.table(columns, metadata=batch.schema.metadata)


def split_rows(folder: Path, state: State, settings: TabularSettings, splitting: bool) -> Split:
    """`folder` holds the parsed batches of the training channel."""
    spelling, parts = spelling_of(state, settings), []
    for batch in spool.read_batches(folder):
        target, labelled = read_target(batch, state, spelling)
        keys = _split_keys(batch, labelled, state, spelling) if splitting else np.zeros(0)
        parts.append((labelled, target[labelled].astype(np.int32 if state["classes"] else np.float64), keys))
    labelled, target, keys = map(np.concatenate, zip(*parts, strict=True))
    del parts
    if not len(target):
        raise UserError(f"No training row has a value in the target column {state['target']!r}.")
    held = hold_out(
        len(target),
        seed=settings.seed,
        fraction=settings.validation_fraction if splitting else 0,
        labels=target if state["classes"] else None,
        times=keys if state["data"]["time_column"] else None,
        groups=keys if state["data"]["group_column"] else None,
    )
    return Split(labelled, held, target)


def encode_training(
    channel: Channel, state: State, settings: TabularSettings, parsed: Path, folder: Path, splitting: bool
) -> Flags:
    """Returns which rows are held out. Where `prepare` ran, its parsed batches save reading the files again."""
    if not spool.has_arrays(folder):
        if not parsed.exists():
            spool.write_batches(parsed, _parsed_batches(channel, state, settings, splitting))
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "held.npy", split_rows(parsed, state, settings, splitting).held)
        spool.write_arrays(folder, _encoded(spool.read_batches(parsed, delete=True), channel, state, settings))
    held: Flags = np.load(folder / "held.npy")
    return held


def encode_channel(channel: Channel, state: State, settings: TabularSettings, folder: Path) -> None:
    if not spool.has_arrays(folder):
        spool.write_arrays(folder, _encoded(_parsed_batches(channel, state, settings, False), channel, state, settings))


def _parsed_batches(channel: Channel, state: State, settings: TabularSettings, splitting: bool) -> Iterator[pa.Table]:
    batches = read_table(channel, columns=state["columns"], target=state["target"], settings=settings)
    return in_threads(lambda batch: parsed_batch(batch, state, spelling_of(state, settings), splitting), batches)


def _encoded(
    batches: Iterable[pa.Table], channel: Channel, state: State, settings: TabularSettings
) -> Iterator[spool.Columns]:
    spelling, counts = spelling_of(state, settings), Counter[str]()
    rows, unknown = 0, np.zeros(len(state["categories"]))

    def encode(batch: pa.Table) -> tuple[spool.Columns, Flags, Mapping[str, int]]:
        target, labelled = read_target(batch, state, spelling)
        if state["classes"]:
            labels = count_labels(batch[state["target"]], spelling.missing)
        else:
            labels = Counter({"": int((~labelled).sum()), "value": int(labelled.sum())})
            target = ((target - state["target_mean"]) / state["target_scale"]).astype(np.float32)
        # A column that showed its first value in a later batch was not parsed in this one.
        present = set(batch.column_names)
        columns = {name: as_array(batch[name]) if name in present else pa.nulls(len(batch)) for name in state["kinds"]}
        return features.encode(columns, state, spelling.missing) | {"target": target}, labelled, labels

    for arrays, labelled, labels in in_threads(encode, batches):
        counts.update(labels)
        rows, unknown = rows + len(labelled), unknown + (arrays["categories"] == 0).sum(0)
        yield arrays if labelled.all() else {name: array[labelled] for name, array in arrays.items()}
    check_labels(counts, state["classes"] or ["value"], channel.name)
    if strange := [one["column"] for one, count in zip(state["categories"], unknown, strict=True) if count > rows / 2]:
        warn(f"Channel {channel.name}: most values of {listing(strange)} were rare or absent in training.")


def _with_columns(batch: pa.Table, needed: Iterable[str], state: State) -> pa.Table:
    """JSON may leave out a value that training sometimes lacked. Any other absent column is more likely a slip."""
    present, source = set(batch.column_names), origin(batch)
    absent = [name for name in needed if name not in present]
    if lacking := [name for name in absent if not (source.sparse and name in state.get("gaps", ()))]:
        role = "the target column" if lacking == [state["target"]] else "columns that the model needs:"
        raise UserError(f"{source.file} lacks {role} {listing(lacking)}. It has {listing(batch.column_names, 40)}.")
    for name in absent:
        batch = batch.append_column(name, pa.nulls(len(batch)))
    return batch


def _split_keys(batch: pa.Table, labelled: Flags, state: State, spelling: Spelling) -> npt.NDArray[Any]:
    if name := state["data"]["time_column"]:
        column = as_array(batch[name]) if name in batch.column_names else pa.nulls(len(batch), pa.float64())
        if not pa.types.is_float64(column.type):
            example = listing(map(str, column.drop_null()[:1].to_pylist()))
            raise UserError(f"Setting time_column needs dates or numbers, but {name!r} has text such as {example}.")
        if (undated := np.isnan(times := floats(column)) & labelled).any():
            raise UserError(f"{place(batch, int(undated.argmax()))}: no value in the time column {name!r}. Fill it in.")
        return times[labelled]
    if name := state["data"]["group_column"]:
        # By a hash, so that memory holds no names, and the split does not depend on the order of the rows.
        coded = features.category_text(as_array(batch[name]), spelling.missing).dictionary_encode()
        hashes = b"".join(blake2b(group.encode(), digest_size=8).digest() for group in coded.dictionary.to_pylist())
        return np.take(np.frombuffer(hashes, "<i8"), np.asarray(coded.indices)[labelled])
    return np.zeros(0)
