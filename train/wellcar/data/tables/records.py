"""Read JSON and JSON Lines: records, rows of values, or the shapes that pandas and model servers use."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from wellcar.base.errors import UserError
from wellcar.data.tables.cells import from_values, spell
from wellcar.data.tables.layout import Hints, names_by_position
from wellcar.data.tables.names import respell, tidy_names
from wellcar.data.tables.origin import Origin, stamp
from wellcar.data.text.decoding import Lines

_BATCH_CHARACTERS = 4 << 20
_MAX_DOCUMENT = 256 << 20
# The keys under which TensorFlow Serving's, Hugging Face's and MLflow's clients put their rows.
REQUEST_KEYS = ("instances", "inputs", "dataframe_records", "dataframe_split")
_ENVELOPES = (*REQUEST_KEYS, "data", "records", "rows", "features")


def read_json(lines: Lines, hints: Hints) -> Iterator[pa.Table]:
    text = lines.read(_BATCH_CHARACTERS)
    first, _, rest = text.strip().partition("\n")
    if not (rest and _is_json(first)):
        lines.unread(text + (more := lines.read(1)))
        if not (more.strip() and _is_json(first)):
            yield from _read_document(lines, hints)
            return
        text = lines.read(_BATCH_CHARACTERS)
    while text:
        numbered = enumerate(text.split("\n"), lines.taken - lines.last_count + 1)
        values = {number: _parse(line, lines.file, number) for number, line in numbered if line.strip()}
        if values:
            yield _to_table(list(values.values()), list(values), lines.file, "line", hints)
        text = lines.read(_BATCH_CHARACTERS)


def _read_document(lines: Lines, hints: Hints) -> Iterator[pa.Table]:
    text = ""
    while more := lines.read(_BATCH_CHARACTERS):
        if len(text := text + more) > _MAX_DOCUMENT:
            raise UserError(f"{lines.file} is one JSON value of over {_MAX_DOCUMENT >> 20} MB. Save it as JSON Lines.")
    if text.strip() and (rows := _rows_of(_parse(text, lines.file, 1), hints)):
        yield _to_table(rows, range(1, len(rows) + 1), lines.file, "row", hints)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, file: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, cause = line + error.lineno - 1, f"{error.msg} at column {error.colno}"
    except (ValueError, RecursionError):
        cause = "It is nested too deeply, or a number is too long"
    raise UserError(f"{file}, line {line}: not valid JSON. {cause}. Give one JSON value, or one on each line.")


def _rows_of(value: Any, hints: Hints) -> list[Any]:
    known = hints.columns or ()
    if isinstance(value, list):
        single = len([name for name in known if name != hints.target]) == 1
        return value if single or not value or isinstance(value[0], list | dict) else [value]
    if not isinstance(value, dict):
        return [value]
    names, data = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(data, list):
        # A row of another length stays a list, and is refused as such.
        fits = [isinstance(row, list) and len(row) == len(names) for row in data]
        return [
            dict(zip(map(str, names), row, strict=True)) if fit else [] for row, fit in zip(data, fits, strict=True)
        ]
    for key in _ENVELOPES:
        if key in value and key not in known and (len(value) == 1 or _holds_rows(value[key])):
            return _rows_of(value[key], hints)
    columns = list(value.values())
    if columns and all(isinstance(column, dict) for column in columns):
        return [{name: column.get(key) for name, column in value.items()} for key in columns[0]]
    if known and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _to_table(rows: list[Any], positions: Sequence[int], file: str, unit: str, hints: Hints) -> pa.Table:
    rows = [_unwrap(row, hints) for row in rows]
    named = isinstance(rows[0], dict)
    for position, row in zip(positions, rows, strict=True):
        if not (isinstance(row, dict) if named else isinstance(row, list) and row and len(row) == len(rows[0])):
            raise UserError(f"{file}, {unit} {position}: give each row as an object, or each as a list of all values.")
    source = Origin(file, unit, header=named, sparse=named)
    if not named:
        names = names_by_position(len(rows[0]), len(rows[0]), f"{file}, {unit} {positions[0]}", hints)
        return stamp(pa.table([from_values(list(c)) for c in zip(*rows, strict=True)], names=names), source, positions)
    # Rows may spell one key in several ways.
    columns: dict[str, list[Any]] = {}
    spellings: dict[tuple[str, ...], list[list[Any]]] = {}
    for index, row in enumerate(rows):
        if (keys := tuple(row)) not in spellings:
            names = respell(tidy_names([spell(key) or "" for key in keys], file), list(columns))
            columns.update({name: [None] * len(rows) for name in names if name not in columns})
            spellings[keys] = [columns[name] for name in names]
            if len(columns) * len(rows) > 50_000_000:
                raise UserError(f"{file}, {unit} {positions[index]}: rows keep bringing new keys. Is this a table?")
        for column, value in zip(spellings[keys], row.values(), strict=True):
            column[index] = value
    return stamp(pa.table({name: from_values(column) for name, column in columns.items()}), source, positions)


def _unwrap(row: Any, hints: Hints) -> Any:
    """SageMaker's own algorithms take `{"features": [...]}`."""
    if not isinstance(row, dict):
        return row if isinstance(row, list) else [row]
    if hints.columns and list(row) == ["features"] and "features" not in hints.columns:
        return row["features"]
    return row
