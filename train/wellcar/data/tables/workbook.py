"""Read one sheet of an xlsx workbook as text, as its CSV would be."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, time
from typing import IO, Any

import pyarrow as pa

from wellcar.base.errors import UserError, require
from wellcar.data.notices import notice
from wellcar.data.tables.cells import spell
from wellcar.data.tables.layout import SAMPLE_ROWS, Hints, Row, find_layout, to_table
from wellcar.data.tables.names import listing, name_key
from wellcar.data.tables.origin import Origin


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
