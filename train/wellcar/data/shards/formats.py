"""Read the records of JSON Lines, Parquet and tar files, from the start or from where a reader left off."""

import json
import pickle
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa

from wellcar.base.errors import UserError
from wellcar.data.kinds import UNPACK_ERRORS, ZSTD, unpacked
from wellcar.data.text.decoding import MAX_LINE
from wellcar.job.channel import is_marker

DAMAGE = (*UNPACK_ERRORS, tarfile.TarError, pa.ArrowException)
_COMPRESSED = r"\.(gz|bz2|xz|zstd?)"
_CHUNK = 1 << 18
_KEYS_REMEMBERED = 10_000

Found = tuple[Any, int, int]
"""A record as it is stored, its size, and the cursor after it. The record is None for a blank line."""


class Span(NamedTuple):
    """The records that begin from `start` and before `end`: at those bytes of a text, or those rows of Parquet."""

    start: int = 0
    end: int | None = None


class Format(NamedTuple):
    read: Callable[[IO[bytes], Span, int], Iterator[Found]]
    """Is given a cursor within the span."""
    decode: Callable[[Any], Any]
    """Makes a new record each time. A transform may change it, and a batch may be loaded twice."""
    unit: str


def _read_lines(file: IO[bytes], span: Span, cursor: int) -> Iterator[Found]:
    stream, end = _content(file), span.end
    if stream is not file:
        # Its name did not say that it is compressed, so it was cut into spans. The first stands for all.
        if span.start:
            return
        end = None
    # A line belongs to the span in which it begins, so all up to the first line end is left out.
    partial, offset = cursor > 0, max(0, cursor - 1)
    _skip(stream, offset)
    for line in _lines(stream):
        if end is not None and offset >= end:
            return
        offset += len(line) + 1
        if not partial:
            yield line if line.strip(b" \t\r\xef\xbb\xbf") else None, len(line), offset
        partial = False


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while chunk := stream.read(_CHUNK):
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
        if len(rest) > MAX_LINE:
            raise UserError(f"a line is longer than the limit of {MAX_LINE >> 20} MB. Give one record a line.")
    if rest:
        yield rest


def _decode_line(line: bytes) -> Any:
    try:
        return json.loads(line.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError:
        raise UserError("not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"not valid JSON: {error.msg}. Give one record a line, in UTF-8.") from None
    except (ValueError, RecursionError):
        raise UserError("nested too deeply, or a number is too long.") from None


def _read_parquet(file: IO[bytes], span: Span, cursor: int) -> Iterator[Found]:
    parquet, row = _open_parquet(file), 0
    columns = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
    flat = all(_is_scalar(field.type) for field in parquet.schema_arrow)
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        if span.end is not None and row >= span.end:
            return
        if row + group.num_rows <= cursor or not group.num_rows:
            row += group.num_rows
            continue
        size = 1 + group.total_byte_size // group.num_rows
        for batch in parquet.iter_batches(min(1024, 1 + _CHUNK * 4 // size), [number], columns, use_threads=False):
            skipped = min(len(batch), max(0, cursor - row))
            row += skipped
            for record in batch.slice(skipped).to_pylist():
                row += 1
                yield record if flat else pickle.dumps(record), size, row


def _is_scalar(kind: pa.DataType) -> bool:
    return pa.types.is_primitive(kind) or kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _decode_row(stored: dict[str, Any] | bytes) -> Any:
    """A row that may hold lists or dicts is kept pickled, which is the fastest way to a deep copy."""
    return dict(stored) if isinstance(stored, dict) else pickle.loads(stored)


def row_groups(file: IO[bytes]) -> list[tuple[int, int]]:
    """The rows and the unpacked bytes of each one in a Parquet file."""
    metadata = _open_parquet(file).metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def _open_parquet(file: IO[bytes]) -> Any:
    from pyarrow.parquet import ParquetFile

    # With a buffer, a huge row group is not read whole.
    return ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)


class _Header(tarfile.TarInfo):
    """tarfile takes a header that is damaged or missing for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        after_padding, tar.after_padding = getattr(tar, "after_padding", False), False
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            tar.after_padding = isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
            if tar.after_padding or (after_padding and isinstance(error, tarfile.EmptyHeaderError)):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from None


def _read_tar(file: IO[bytes], span: Span, cursor: int) -> Iterator[Found]:
    """Neighbours whose names agree up to the first dot are one record, as in WebDataset."""
    record: dict[str, Any] = {}
    earlier: dict[str, set[str]] = {}
    size = end = 0
    for name, content, after in _tar_files(file, cursor):
        folder, slash, base = name.rpartition("/")
        stem, _, extension = base.partition(".")
        key, extension = folder + slash + stem, extension.lower()
        if record and (key != record["__key__"] or extension in record):
            if len(earlier) < _KEYS_REMEMBERED:
                earlier[record["__key__"]] = set(record)
            yield record, size, end
            record, size = {}, 0
        if not record and extension not in earlier.get(key, [extension]):
            raise UserError(f"the files of sample {key} do not follow one another. Pack them with tar --sort=name.")
        record |= {"__key__": key, extension: content}
        size, end = size + len(content), after
    if record:
        yield record, size, end


def _tar_files(file: IO[bytes], cursor: int) -> Iterator[tuple[str, bytes, int]]:
    stream = _content(file)
    _skip(stream, cursor)
    # Archives that were joined with `cat` have padding between them.
    tar: Any
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_Header, ignore_zeros=True, encoding="utf-8") as tar:
        while member := tar.next():
            tar.members.clear()
            name = member.name.removeprefix("./")
            if member.isdir() or any(map(is_marker, name.split("/"))):
                continue
            if not member.isfile():
                raise UserError(f"{name} is a link, not a file. Pack it with tar --dereference --hard-dereference.")
            yield name, tar.extractfile(member).read(), cursor + tar.offset


def _content(file: IO[bytes]) -> IO[bytes]:
    stream = unpacked(file)
    if stream is not file:
        return stream
    is_zstd = file.read(len(ZSTD)) == ZSTD
    file.seek(0)
    return pa.input_stream(file, compression="zstd") if is_zstd else file


def _skip(stream: IO[bytes], count: int) -> None:
    if stream.seekable():
        stream.seek(count)
        return
    while count and (chunk := stream.read(min(count, _CHUNK))):
        count -= len(chunk)


LINES = Format(_read_lines, _decode_line, "line")
PARQUET = Format(_read_parquet, _decode_row, "row")
TAR = Format(_read_tar, dict, "sample")
_NAMES = {
    rf"\.(tar({_COMPRESSED})?|tgz)$": TAR,
    r"\.(parquet|pq)$": PARQUET,
    rf"\.(jsonl|ndjson)({_COMPRESSED})?$|\.json{_COMPRESSED}$": LINES,
}


def format_of(name: str) -> Format | None:
    return next((found for pattern, found in _NAMES.items() if re.search(pattern, name, re.IGNORECASE)), None)


def may_be_lines(name: str) -> bool:
    """Spark writes JSON Lines as `.json`, or with no extension. So are files named that only describe a dataset."""
    return bool(re.search(r"(?i)\.json$|(^|/)[^./]*$", name))


def is_compressed(name: str) -> bool:
    return bool(re.search(rf"(?i){_COMPRESSED}$", name))
