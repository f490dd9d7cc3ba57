"""Open one table file, by what is in it rather than by its name."""

import zipfile
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO

import numpy as np
import pyarrow as pa

from wellcar.base.errors import UserError
from wellcar.data.kinds import PARQUET, UNPACK_ERRORS, ZIP, ZSTD, unpacked
from wellcar.data.tables.delimited import read_delimited
from wellcar.data.tables.layout import Hints
from wellcar.data.tables.names import tidy_names
from wellcar.data.tables.origin import Origin, stamp
from wellcar.data.tables.records import read_json
from wellcar.data.tables.workbook import read_workbook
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
