"""Match column names, whatever their letter case and spacing."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import pyarrow as pa

from wellcar.base.console import say
from wellcar.base.errors import UserError, did_you_mean
from wellcar.data.tables.origin import origin

MAX_COLUMNS = 50_000


def name_key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def listing(names: Iterable[str], most: int = 12) -> str:
    """Names or values for a message: quoted, and cut short."""
    names = list(names)
    shown = ", ".join(repr(name if len(name) <= 60 else f"{name[:57]}...") for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def by_position(count: int) -> list[str]:
    """The names of columns that have none."""
    return [str(index) for index in range(count)]


def tidy_names(cells: Sequence[str], file: str) -> list[str]:
    """Trimmed, none empty, and no two alike."""
    if len(cells) > MAX_COLUMNS:
        raise UserError(f"{file} has {len(cells):,} columns; the limit is {MAX_COLUMNS:,}. Is each sample one row?")
    names: dict[str, None] = {}
    for index, cell in enumerate(cells):
        name = " ".join(unicodedata.normalize("NFC", cell).replace("\ufeff", "").split()) or f"unnamed_{index}"
        while name in names:
            name = f"{name}_{index}"
        names[name] = None
    return list(names)


def respell(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Each name as `known` spells it. An exact match goes first, so `x` and `X` can both be columns."""
    exact = set(names) & set(known)
    free = {name_key(name): name for name in reversed(known) if name not in exact}
    return [name if name in exact else free.pop(name_key(name), name) for name in names]


def align(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    names = respell(table.column_names, columns)
    if names == table.column_names:
        return table
    return table.rename_columns(names).replace_schema_metadata(table.schema.metadata)


def find_column(names: Sequence[str], wanted: str, setting: str = "target") -> str:
    """The column that a setting gives by name or by index. A name wins."""
    [name] = respell([wanted], names)
    if name in names:
        return name
    if re.fullmatch(r"-?[0-9]{1,9}", wanted) and -len(names) <= int(wanted) < len(names):
        return names[int(wanted)]
    if list(names) == by_position(len(names)):
        raise UserError(
            f"Setting {setting} is {wanted!r}, but the data has no header, and its columns are 0 to {len(names) - 1}. "
            "Give one of those, or --header true if the first line does hold names."
        )
    raise UserError(
        f"Setting {setting} is {wanted!r}, but the data has no such column.{did_you_mean(wanted, names)} "
        f"Its columns are {listing(names, 40)}."
    )


def find_target(table: pa.Table, wanted: str | None) -> str:
    if wanted is not None:
        return find_column(table.column_names, wanted)
    if origin(table).header:
        raise UserError(
            f"Say which column to predict: --target NAME. The columns are {listing(table.column_names, 40)}."
        )
    say("No header and no target: the first column is the target, as on SageMaker. --target INDEX picks another.")
    return str(table.column_names[0])
