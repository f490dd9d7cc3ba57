"""Where a batch of rows came from. It travels in the batch's metadata, so that an error can name file and line."""

import json
from dataclasses import asdict, dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_ORIGIN, _POSITIONS = b"wellcar.origin", b"wellcar.positions"


@dataclass(frozen=True)
class Origin:
    file: str = "The input"
    unit: str = "row"
    """What positions count: lines or rows."""
    header: bool = True
    """Whether the file named its columns."""
    sparse: bool = False
    """Whether the format lets a row leave out its empty fields, as JSON does."""
    decimal: str | None = None
    day_first: bool | None = None


def stamp(table: pa.Table, source: Origin, positions: npt.ArrayLike | None = None) -> pa.Table:
    """`positions` has each row's 1-based line or row number. Without it, those that the table has are kept."""
    packed = _metadata(table).get(_POSITIONS, b"") if positions is None else np.asarray(positions, np.int64).tobytes()
    return table.replace_schema_metadata({_ORIGIN: json.dumps(asdict(source)), _POSITIONS: packed})


def origin(table: pa.Table) -> Origin:
    return Origin(**json.loads(_metadata(table).get(_ORIGIN, "{}")))


def keep_rows(table: pa.Table, keep: npt.NDArray[np.bool_]) -> pa.Table:
    """Filter, and still know each row's position."""
    return table if keep.all() else stamp(table.filter(keep), origin(table), _positions(table)[keep])


def slice_rows(table: pa.Table, start: int, count: int) -> pa.Table:
    return stamp(table.slice(start, count), origin(table), _positions(table)[start : start + count])


def place(table: pa.Table, row: int) -> str:
    """Such as `train.csv, line 41`."""
    source, positions = origin(table), _positions(table)
    # A table that was sliced since it was read no longer lines up with its positions.
    return f"{source.file}, {source.unit} {positions[row]}" if len(positions) == len(table) else source.file


def _positions(table: pa.Table) -> npt.NDArray[np.int64]:
    packed = _metadata(table).get(_POSITIONS)
    return np.arange(1, len(table) + 1) if packed is None else np.frombuffer(packed, np.int64)


def _metadata(table: pa.Table) -> dict[bytes, bytes]:
    return table.schema.metadata or {}
