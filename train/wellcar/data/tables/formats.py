"""Open one table file, by what is in it rather than by its name."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, time
from pathlib import PurePath
from typing import IO, Any

import numpy as np
import pyarrow as pa

from wellcar.base.errors import UserError, require
from wellcar.data.kinds import PARQUET, UNPACK_ERRORS, ZIP, ZSTD, unpacked
from wellcar.data.notices import notice
from wellcar.data.tables.cells import spell
from wellcar.data.tables.delimited import read_delimited
from wellcar.data.tables.layout import SAMPLE_ROWS, Hints, Row, find_layout, to_table
from wellcar.data.tables.names import listing, name_key, tidy_names
from wellcar.data.tables.origin import Origin, stamp
from wellcar.data.tables.records import read_json
from wellcar.data.text.decoding import Lines

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as xlsx or CSV",
    ZSTD: "compressed with zstd. Unpack it, or use gzip",
    b"\x93NUMPY": "a NumPy array, not a table. Save it as CSV or Parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
}
_DAMAGE = (*UNPACK_ERRORS, zipfile.BadZipFile, pa.ArrowException, SyntaxError)


def suffix(name: str) -> str:
    """The extension in lower case, without that of any compression."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in (".gz", ".bz2", ".xz") else path.suffix


def read_stream(stream: IO[bytes], file: str, extension: str, hints: Hints) -> Iterator[pa.Table]:
    try:
        stream = unpacked(stream)
        start = stream.read(512)
        stream.seek(0)
        for magic, what in _REFUSED.items():
            if start.startswith(magic):
                raise UserError(f"{file} is {what}.")
        if start[257:262] == b"ustar":
            raise UserError(f"{file} is a tar archive. Unpack it, and give the table or its folder.")
        if start.startswith(PARQUET + b"\x15") or (extension == ".parquet" and start):
            yield from _read_parquet(stream, file)
        elif start.startswith(ZIP):
            yield from read_workbook(stream, file, hints)
        else:
            is_json = extension in JSON_SUFFIXES or start.lstrip(b"\xef\xbb\xbf \r\n").startswith((b'{"', b'[{"'))
            yield from (read_json if is_json else read_delimited)(Lines(stream, file, hints.settings.encoding), hints)
    except _DAMAGE as error:
        raise UserError(f"Cannot read {file}: {str(error).rstrip('.')}. Is it damaged, or cut short?") from None


def _read_parquet(stream: IO[bytes], file: str) -> Iterator[pa.Table]:
    from pyarrow.parquet import ParquetFile

    # With a buffer, a huge row group is not read whole.
    parquet = ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
    stored = parquet.schema_arrow.names
    kept = [index for index, name in enumerate(stored) if not name.startswith("__index_level_")]
    names, done = tidy_names([stored[index] for index in kept], file), 0
    for batch in parquet.iter_batches(max(256, min(65_536, 1_000_000 // max(1, len(stored))))):
        table = pa.table([_plain_text(batch.column(index)) for index in kept], names=names)
        yield stamp(table, Origin(file), np.arange(done, done + len(table)) + 1)
        done += len(table)


def _plain_text(column: pa.Array) -> pa.Array:
    """Polars and pandas store text in other types, which Arrow's functions do not all take."""
    other = pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type)
    return column.cast(pa.string()) if other else column


def read_workbook(stream: IO[bytes], file: str, hints: Hints) -> Iterator[pa.Table]:
    openpyxl = require("openpyxl", "xlsx")
    # It warns of each style and extension that it does not know.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    except (KeyError, ValueError, OSError):
        raise UserError(f"{file} is a zip archive, but no xlsx workbook. Unpack it, or save it as xlsx.") from None
    rows = _rows(_choose_sheet(book.worksheets, file, hints))
    if not (sample := list(itertools.islice(rows, SAMPLE_ROWS))):
        return
    # A table need not start in column A.
    margin = min(next(index for index, cell in enumerate(row.cells) if cell) for row in sample)
    width = max(len(row.cells) for row in sample)

    def fit(row: Row) -> Row:
        if any(row.cells[:margin]):
            raise UserError(f"{file}, row {row.position}: there is a value to the left of the table. Remove it.")
        return Row(row.position, (row.cells + [""] * (width - len(row.cells)))[margin:])

    source = Origin(file)
    layout = find_layout([fit(row) for row in sample], source, hints)
    data = (fit(row) for row in itertools.chain(sample, rows) if row.position > layout.after)
    while batch := list(itertools.islice(data, max(1, 500_000 // width))):
        yield to_table(batch, layout, replace(source, header=layout.header))


def _choose_sheet(sheets: list[Any], file: str, hints: Hints) -> Any:
    if (wanted := hints.settings.sheet) is not None:
        for sheet in sheets:
            if name_key(sheet.title) == name_key(wanted):
                return sheet
        raise UserError(f"{file} has no sheet {wanted!r}. It has {listing(sheet.title for sheet in sheets)}.")
    starts = {sheet: list(itertools.islice(_rows(sheet), 50)) for sheet in sheets if sheet.sheet_state == "visible"}
    filled = [sheet for sheet, rows in starts.items() if rows] or sheets[:1]
    # A cover sheet has a few notes, and not the columns that are wanted.
    names = set(map(name_key, filter(None, [hints.target, *(hints.columns or ())])))
    filled.sort(key=lambda sheet: _unlike_the_table(starts.get(sheet, []), names))
    if len(filled) > 1:
        others = listing(sheet.title for sheet in filled[1:])
        notice(f"{file}: reading sheet {filled[0].title!r}, and not {others}. --sheet picks another.")
    return filled[0]


def _unlike_the_table(rows: list[Row], names: set[str]) -> tuple[bool, bool]:
    wide = [row.cells for row in rows if len(row.cells) > 1]
    return not any(names.intersection(map(name_key, cells)) for cells in wide), len(wide) < 2


def _rows(sheet: Any) -> Iterator[Row]:
    # Some programs record a wrong size, which would cut the sheet short.
    sheet.reset_dimensions()
    for position, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(position, cells)


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) is int and set(cell.number_format or "") == {"0"}:
        return f"{value:0{len(cell.number_format)}d}"
    return (spell(value) or "").strip()
