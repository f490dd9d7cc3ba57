"""R's `write.table` starts each row with its name, and leaves that column out of the header."""

import itertools
import re

from wellcar.base.errors import UserError
from wellcar.data.notices import notice
from wellcar.data.tables.dates import is_date
from wellcar.data.tables.layout import Hints, Row, is_header, is_value, usual_width
from wellcar.data.tables.origin import Origin


def with_row_names(rows: list[Row], source: Origin, hints: Hints, separator: str, quoted: bool) -> list[Row]:
    """The first rows, with an empty name at the start of such a header, as `write.csv` and pandas have it.

    `quoted` says that the header and the first row both start with a quote.
    """
    width = usual_width(rows[len(rows) // 2 :])
    below = next(index for index, row in enumerate(rows) if len(row.cells) == width)
    if not below or len(rows[below - 1].cells) != width - 1:
        return rows
    header, body = rows[below - 1], [row.cells for row in rows[below:] if len(row.cells) == width]
    # A last column without any value is taken for a separator at the end of each row, unless training had row names.
    if not any(cells[-1] for cells in body) and not (quoted and hints.columns and hints.columns[0] == "unnamed_0"):
        return rows
    padded = [*rows[: below - 1], Row(header.position, ["", *header.cells]), *rows[below:]]
    if not is_header(padded, below - 1, hints):
        return rows
    could_be_split = separator == "," and not quoted and _has_two_whole_numbers(body)
    if (
        could_be_split
        or not _are_names([cells[0] for cells in body], quoted)
        or _lacks_its_last_name(header, body, quoted)
    ):
        raise UserError(
            f"{source.file}, line {rows[below].position}: {width} fields, but the header has {width - 1}. Add the "
            "missing name to the header: at its start, if each row begins with its own name. If a value contains the "
            "separator, quote it."
        )
    if not hints.request:
        notice(f"{source.file}: the header is one name short, so the first column is taken for row names, as in R.")
    return padded


def _are_names(cells: list[str], quoted: bool) -> bool:
    """In R no two rows have the same name."""
    amounts = not quoted and any(is_value(cell) and not cell.isdecimal() and not is_date(cell) for cell in cells)
    return all(cells) and len(set(cells)) == len(cells) and not amounts


def _lacks_its_last_name(header: Row, body: list[list[str]], quoted: bool) -> bool:
    """R writes NA where a value is missing, so a last column that is often empty holds stray notes.

    A header that starts with `id` names the first column, unless the second holds ids too.
    """
    if quoted:
        return False
    has_id = re.search(r"(?i)(^|[\W_])id$", header.cells[0]) and not _are_names([cells[1] for cells in body], quoted)
    return bool(has_id) or 2 * sum(not cells[-1] for cells in body) >= len(body)


def _has_two_whole_numbers(body: list[list[str]]) -> bool:
    """Side by side in every row, as a decimal comma or a thousands mark would leave them."""
    pairs = itertools.pairwise(zip(*body, strict=True))
    return any(
        all(re.fullmatch(r"\W*\d+", cell) for cell in left) and all(re.fullmatch(r"\d+\W*", cell) for cell in right)
        for left, right in pairs
    )
