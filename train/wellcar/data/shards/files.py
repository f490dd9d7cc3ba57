"""The shards of a channel: which of its files they are, and how each is opened and cut."""

import contextlib
import hashlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

from wellcar.base.errors import UserError
from wellcar.data.kinds import is_note, own_files
from wellcar.data.notices import notice
from wellcar.data.shards import formats
from wellcar.data.shards.formats import LINES, PARQUET, TAR, Found, Span
from wellcar.job.channel import Channel
from wellcar.storage.shards import Shard, list_shards, open_shard

# A file that holds more than this share of the data is cut into spans, which are shuffled as files are.
_LARGE_SHARE = 1 / 32
_SPANS_IN_ALL, _SMALLEST_SPAN = 256, 1 << 20

Record = tuple[int, int, int, Any]
"""A shard's number, the start of a span in it, the record's index in the span, and the record as it is stored."""


class ShardFiles:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.shards = _choose(channel, list_shards(channel))
        self.formats = [formats.format_of(shard.name) or LINES for shard in self.shards]
        self._total = sum(shard.size for shard in self.shards)
        self._spans: dict[int, list[tuple[Span, int]]] = {}

    def digest(self) -> str:
        """A lone file is the same data under any name, as it is to the job's fingerprint."""
        names = [(shard.name if len(self.shards) > 1 else "", shard.size) for shard in self.shards]
        return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]

    def held(self) -> bytes:
        """For each shard, whether this host can open it."""
        return bytes(shard.location is not None for shard in self.shards)

    def spans(self, number: int) -> list[tuple[Span, int]]:
        """A shard's parts that can be read apart, each with about its bytes."""
        shard = self.shards[number]
        size = max(_SMALLEST_SPAN, self._total // _SPANS_IN_ALL)
        whole = self.formats[number] is TAR or formats.is_compressed(shard.name)
        if whole or shard.size <= max(size, _LARGE_SHARE * self._total):
            return [(Span(), shard.size)]
        if number not in self._spans:
            cut = self._cut_parquet if self.formats[number] is PARQUET else _cut_lines
            self._spans[number] = list(cut(shard, size))
        return self._spans[number]

    def read(self, number: int, span: Span, cursor: int) -> Generator[Found, None, None]:
        with self._open(self.shards[number]) as file:
            yield from self.formats[number].read(file, span, cursor)

    def decode(self, record: Record) -> Any:
        try:
            return self.formats[record[0]].decode(record[3])
        except UserError as error:
            raise UserError(f"{self.where(record)}: {error}") from None

    def where(self, record: Record) -> str:
        number, start, index, stored = record
        location, kind = self.shards[number].location, self.formats[number]
        if kind is TAR:
            return f"{location}, sample {stored['__key__']}"
        if kind is LINES and start:
            return f"{location}, line {index + 1} of those that begin from byte {start}"
        return f"{location}, {kind.unit} {start + index + 1}"

    def _cut_parquet(self, shard: Shard, size: int) -> Iterator[tuple[Span, int]]:
        with self._open(shard) as file:
            groups = formats.row_groups(file)
        packed = shard.size / max(1, sum(unpacked for _, unpacked in groups))
        start = end = weight = 0
        for rows, unpacked in groups:
            end, weight = end + rows, weight + round(unpacked * packed)
            if weight >= size:
                yield Span(start, end), weight
                start, weight = end, 0
        if end > start:
            yield Span(start, end), weight

    @contextlib.contextmanager
    def _open(self, shard: Shard) -> Iterator[IO[bytes]]:
        try:
            with open_shard(self.channel, shard) as file:
                yield file
        except UserError as error:
            named = str(shard.location) in str(error)
            raise error if named else UserError(f"{shard.location}: {error}") from None
        except formats.DAMAGE as error:
            # A store or a mount that fails may be back for the job's restart. Damage stays.
            if isinstance(error, OSError) and error.errno:
                error.filename = shard.location
                raise
            cause = str(error).strip().rstrip(".")
            raise UserError(f"Cannot read {shard.location}: {cause}. Is it damaged, or cut short?") from None


def _cut_lines(shard: Shard, size: int) -> Iterator[tuple[Span, int]]:
    for start in range(0, shard.size, size):
        yield Span(start, start + size), min(size, shard.size - start)


def _choose(channel: Channel, listed: list[Shard]) -> list[Shard]:
    channel = Channel(channel.name, Path(channel.location))  # Only names are looked at, and it may have no path.
    by_path = {channel.path / shard.name: shard for shard in listed if shard.size}
    files = [by_path[path] for path in own_files(channel, [path for path in by_path if not is_note(path)])]
    known = [shard for shard in files if formats.format_of(shard.name)]
    # img2dataset puts a Parquet file of the same samples beside each tar.
    tars = [shard for shard in known if formats.format_of(shard.name) is TAR]
    chosen = tars or known or [shard for shard in files if formats.may_be_lines(shard.name)]
    if not chosen:
        held = f"has {files[0].name}" if files else "is empty"
        raise UserError(
            f"Channel {channel.name} {held}, but shards must be .jsonl, .parquet or .tar files. "
            "JSON Lines and tar may be compressed with gzip, bzip2, xz or zstd."
        )
    if others := sorted({shard.name for shard in files} - {shard.name for shard in chosen}):
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        kinds = "tar files" if tars else "JSON Lines and Parquet"
        notice(f"Channel {channel.name}: reading its {kinds}, and leaving out {others[0]}{more}.")
    return chosen
