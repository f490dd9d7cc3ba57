"""Read a file, a folder of parts or a request body as batches of rows that all have the same columns."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wellcar.base.errors import UserError
from wellcar.data.kinds import UNPACKERS, ZIP, is_note, own_files
from wellcar.data.notices import notice
from wellcar.data.tables.cells import as_text, find_decimal, flags
from wellcar.data.tables.dates import find_day_first
from wellcar.data.tables.formats import read_stream, suffix
from wellcar.data.tables.layout import Hints, is_value, names_by_position
from wellcar.data.tables.names import align, by_position, listing, name_key
from wellcar.data.tables.origin import keep_rows, origin, place, stamp
from wellcar.data.tables.settings import TableSettings
from wellcar.job.channel import Channel

_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx", ".xlsm")
# These also hold notes and metadata, so they count only in a folder that has nothing better.
_VAGUE_SUFFIXES = ((".json",), (".data", ".dat"), ("", ".txt"))
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum|summe|gesamt|totale|totaal|итого|合计|合計):?")


def is_table(path: Path) -> bool:
    return suffix(path.name) in (*_SUFFIXES, ".json")


def read_table(
    source: Channel | Path,
    *,
    columns: Sequence[str] | None = None,
    target: str | None = None,
    settings: TableSettings | None = None,
) -> Iterator[pa.Table]:
    """Text formats give trimmed strings, with null for an empty cell. Parquet and JSON keep their types.

    Given training's `columns`, names take that spelling, and rows with no header take those names, with or without
    `target`. Columns that nothing names are "0", "1" and so on.
    """
    channel = source if isinstance(source, Channel) else Channel("input", source)
    hints = Hints(settings or TableSettings(), columns, target)
    names: list[str] = []
    left_out: set[str] = set()
    first_file = ""
    try:
        for file in _table_files(channel):
            partitions = _partitions(file, channel.path)
            own = hints.columns and [name for name in hints.columns if name_key(name) not in map(name_key, partitions)]
            with file.open("rb") as stream:
                batches = read_stream(stream, str(file), suffix(file.name), replace(hints, columns=own))
                for batch in _cleaned(batches, hints):
                    batch = _named(_with_partitions(batch, partitions), names or columns or (), hints)
                    if not names:
                        names, first_file = batch.column_names, str(file)
                        hints = replace(hints, columns=columns or names, target=target if columns else None)
                    yield _conformed(batch, names, first_file, left_out)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or channel.path}: {error.strerror}.") from None
    if not names:
        raise UserError(f"{channel.path} has no rows of data. Check the path, and the step that wrote it.")


def read_body(
    data: bytes, content_type: str, *, columns: Sequence[str] | None = None, target: str | None = None
) -> pa.Table:
    """A request's rows, as `read_table` would give them. Only blank lines are passed over."""
    kind, _, parameters = content_type.lower().partition(";")
    charset = re.search(r'charset="?([\w-]+)', parameters)
    try:
        settings = TableSettings(encoding=charset and charset[1], separator="tab" if "tab-sep" in kind else None)
    except ValueError:
        raise UserError(f"The request's charset is unknown: {content_type[:100]!r}. Send UTF-8.") from None
    # A few kilobytes can unpack to gigabytes.
    if data.startswith((*UNPACKERS, ZIP)):
        raise UserError("The request is compressed. Send plain CSV, JSON or JSON Lines.")
    hints = Hints(settings, columns, target, request=True)
    stream = read_stream(io.BytesIO(data), "The request", ".json" if "json" in kind else "", hints)
    batches = [_named(batch, columns or (), hints) for batch in _cleaned(stream, hints)]
    if not batches:
        raise UserError("The request has no rows.")
    names = batches[0].column_names
    batches = [_conformed(batch, names, "its first row", set()) for batch in batches]
    if any(batch.schema != batches[0].schema for batch in batches):
        texts = [pa.table([as_text(column) for column in batch.columns], names=names) for batch in batches]
        return stamp(pa.concat_tables(texts), origin(batches[0]), [])
    return pa.concat_tables(batches)


def _table_files(channel: Channel) -> list[Path]:
    files = channel.files()
    if len(files) == 1:
        return files
    files = [file for file in files if not is_note(file)]
    for suffixes in (_SUFFIXES, *_VAGUE_SUFFIXES):
        if chosen := [file for file in files if suffix(file.name) in suffixes]:
            if others := sorted(set(files) - set(chosen)):
                shown = listing((str(file.relative_to(channel.path)) for file in others), 5)
                notice(f"Warning: {channel.path}: not read, as they are not named like tables: {shown}.")
            return own_files(channel, chosen)
    return own_files(channel, files)


def _partitions(file: Path, root: Path) -> dict[str, str | None]:
    """Spark and Hive keep a column's value in a folder named `key=value`."""
    pairs = (folder.split("=", 1) for folder in file.relative_to(root).parts[:-1] if "=" in folder[1:])
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def _with_partitions(batch: pa.Table, partitions: dict[str, str | None]) -> pa.Table:
    for name, value in partitions.items():
        if name_key(name) not in map(name_key, batch.column_names):
            batch = batch.append_column(name, pa.repeat(pa.scalar(value or None, pa.string()), len(batch)))
    return batch


def _named(batch: pa.Table, known: Sequence[str], hints: Hints) -> pa.Table:
    """Under the known names. Where training had no header, a header means nothing, and columns go by position."""
    names = batch.column_names
    if list(known) == by_position(len(known)) and known and not set(names) & set(known):
        names = names_by_position(len(names), len(names), origin(batch).file, replace(hints, columns=known))
        return batch.rename_columns(names).replace_schema_metadata(batch.schema.metadata)
    return align(batch, known)


def _conformed(batch: pa.Table, names: list[str], first_file: str, left_out: set[str]) -> pa.Table:
    if batch.column_names == names:
        return batch
    source, present = origin(batch), set(batch.column_names)
    absent = [name for name in names if name not in present]
    if absent and not (source.sparse and len(absent) < len(names)):
        raise UserError(
            f"{source.file} lacks columns that {first_file} has: {listing(absent)}. "
            "All files in one folder must be parts of one table."
        )
    if extra := sorted(present - set(names) - left_out):
        notice(f"Warning: {source.file}: left out columns that the first rows of {first_file} lack: {listing(extra)}.")
        left_out.update(extra)
    for name in absent:
        batch = batch.append_column(name, pa.nulls(len(batch)))
    return batch.select(names)


def _cleaned(batches: Iterator[pa.Table], hints: Hints) -> Iterator[pa.Table]:
    """One file's batches, without empty rows, repeated headers or totals, and marked with how it writes values."""
    decimal: str | None = hints.settings.decimal
    held, day_first = None, hints.settings.day_first
    for batch in batches:
        if len(batch) and not hints.request and all(column.null_count for column in batch.columns):
            batch = keep_rows(batch, np.any([flags(column.is_valid()) for column in batch.columns], axis=0))
        if not hints.request:
            batch = _without_headers(batch)
        if not len(batch):
            continue
        if held is None:
            text = _sample_text(batch)
            decimal = decimal or find_decimal(text)
            day_first = find_day_first(text) if day_first is None else day_first
        else:
            yield held
        held = stamp(batch, replace(origin(batch), decimal=decimal, day_first=day_first))
    if held is not None:
        yield held if hints.request else _without_total(held)


def _without_headers(batch: pa.Table) -> pa.Table:
    """Files that were joined end to end keep their headers, which would become rows with a class of their own."""
    repeats = np.full(len(batch), origin(batch).header and batch.num_columns > 1)
    for name, column in zip(batch.column_names, batch.columns, strict=True):
        if not (repeats.any() and pa.types.is_string(column.type)):
            return batch
        repeats &= flags(pc.equal(column, name) if not name.startswith("unnamed_") else column.is_null())
    if repeats.any():
        notice(
            f"Warning: {place(batch, int(repeats.argmax()))}: left out {repeats.sum():,} rows that repeat the header."
        )
    return keep_rows(batch, ~repeats)


def _sample_text(batch: pa.Table) -> pa.Array:
    rows = np.arange(0, len(batch), max(1, len(batch) * batch.num_columns // 50_000))
    texts = [column for column in batch.take(rows).columns if pa.types.is_string(column.type)]
    return pa.chunked_array([chunk for column in texts for chunk in column.chunks], pa.string()).combine_chunks()


def _without_total(batch: pa.Table) -> pa.Table:
    cells = [(index, value) for index, column in enumerate(batch.columns) if (value := column[-1].as_py()) is not None]
    index, word = cells[0]
    if len(batch) < 3 or len(cells) < 2 or not isinstance(word, str) or not _TOTAL.fullmatch(word):
        return batch
    if flags(pc.equal(as_text(batch[index]), word)).sum() > 1 or not all(is_value(str(v)) for _, v in cells[1:]):
        return batch
    notice(f"Warning: {place(batch, len(batch) - 1)}: left out the last row, which holds totals ({word!r}).")
    return keep_rows(batch, np.arange(len(batch)) < len(batch) - 1)
