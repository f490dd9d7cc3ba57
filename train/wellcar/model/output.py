"""Write tables of predictions as CSV, JSON or Parquet, one table at a time."""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from wellcar.base import console
from wellcar.base.errors import UserError

# A lone sign, a number or a telephone number calls nothing.
_FORMULA = re.compile(r"\s*(?:[=@].|[+-](?![\d\s.,()+-]*(?:[eE][+-]?\d+)?\Z))", re.DOTALL)


def write_csv(tables: Iterable[pa.Table], file: IO[bytes], *, header: bool = True, verbatim: bool = False) -> None:
    """Unless `verbatim`, text that a spreadsheet would run as a formula gets a leading apostrophe."""
    warned = False
    for table in tables:
        columns = [_cells(column) for column in table.columns]
        names = [table.column_names] if header else []
        texts = [
            cells for cells, kind in zip(columns, table.schema.types, strict=True) if not pa.types.is_primitive(kind)
        ]
        defused = 0 if verbatim else sum(map(_defuse, names + texts))
        if defused and not warned:
            console.warn("Text that starts like a formula was given a leading '. Add --verbatim to leave it as it is.")
            warned = True
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([*names, *zip(*columns, strict=True)])
        file.write(text.getvalue().encode())
        header = False


def write_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    rest = iter(tables)
    first = next(rest)
    # A column that starts out empty has no type yet, and anything can be written as text.
    schema = pa.schema([(f.name, pa.string() if pa.types.is_null(f.type) else f.type) for f in first.schema])
    with pq.ParquetWriter(file, schema) as writer:
        writer.write_table(first.cast(schema))
        for table in rest:
            try:
                writer.write_table(table.cast(schema))
            except pa.ArrowException as error:
                raise UserError(f"A column changes its type partway through the input: {error}. Write CSV.") from None


def json_rows(table: pa.Table) -> list[str]:
    return [_json(row) for row in table.to_pylist()]


def _cells(column: pa.ChunkedArray) -> list[str | None]:
    if pa.types.is_nested(column.type):
        return [None if value is None else _json(value) for value in column.to_pylist()]
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        return [_plain(value) for value in column.to_pylist()]
    return list(column.cast(pa.large_string()).to_pylist())


def _defuse(cells: list[Any]) -> int:
    formulas = [index for index, cell in enumerate(cells) if cell and _FORMULA.match(cell)]
    for index in formulas:
        cells[index] = "'" + cells[index]
    return len(formulas)


def _json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    """JSON has neither bytes nor NaN."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value
