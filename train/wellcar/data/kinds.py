"""What a file's name or first bytes say: its kind, and the split that it belongs to. This imports nothing heavy."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from wellcar.base.errors import UserError
from wellcar.data.notices import notice
from wellcar.job.channel import Channel

# Pillow cannot read HEIC. It counts as an image so that such a file is named, and not passed over.
IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[pgb]m|hei[cf])(?![.\w])")
_ARRAY_NAME = re.compile(r"(?i)(\.np[yz]|[-.]idx\d(-\w+)?(\.gz)?)$")
_TEXT_NAME = re.compile(r"(?i)\.(txt|text|md|rst)(\.gz|\.bz2|\.xz)?$")
_NOTE_NAME = re.compile(r"(?i)(readme|licen[cs]e|mltable)(\..*)?")
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
ZIP, PARQUET, ZSTD = b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd"
UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
}
UNPACK_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

T = TypeVar("T")


def unpacked(stream: IO[bytes]) -> IO[bytes]:
    """The content of a stream, compressed or not. Names don't tell: browsers unpack a download and keep its name."""
    start = stream.read(8)
    stream.seek(0)
    return next((unpack(stream) for magic, unpack in UNPACKERS.items() if start.startswith(magic)), stream)


def is_image(path: Path) -> bool:
    return bool(IMAGE_NAME.fullmatch(path.suffix))


def is_array_file(path: Path) -> bool:
    return bool(_ARRAY_NAME.search(path.name))


def is_plain_text(path: Path) -> bool:
    return bool(_TEXT_NAME.search(path.name))


def is_note(path: Path) -> bool:
    return bool(_NOTE_NAME.fullmatch(path.name))


def part_named(name: str) -> str | None:
    """`train`, `validation` or `test`, if a word of `name` says so. The last such word counts."""
    return next((_PARTS[word] for word in reversed(re.split(r"[^a-z0-9]+", name.lower())) if word in _PARTS), None)


def own_part(channel: Channel, items: Sequence[T], name: Callable[[T], str], *, only: bool = False) -> list[T]:
    """The items named for this channel, where they are named for several. Otherwise all of them.

    With `only`, one item named for this channel is enough to leave out those that are not.
    """
    names = [name(item) for item in items]
    parts = {text: part_named(text) for text in set(names)}
    found = {part for part in parts.values() if part}
    if len(found) < 2 and not (only and channel.name in found):
        return list(items)
    if channel.name not in found:
        raise UserError(
            f"Channel {channel.name}: {channel.path} holds {' and '.join(sorted(found))} data, but none that is named "
            f"for {channel.name}. Give the path of the part that you mean."
        )
    own = [item for item, text in zip(items, names, strict=True) if parts[text] == channel.name]
    if len(own) < len(items):
        notice(f"Channel {channel.name}: reading only the part of {channel.path} that is named for {channel.name}.")
    return own


def own_files(channel: Channel, files: Sequence[Path]) -> list[Path]:
    """As `own_part`, but only where most files are named for a part: among many, a `blood test.csv` is chance."""

    def name(file: Path) -> str:
        # A folder such as `env=test` holds a column's value.
        return "/".join(part for part in file.relative_to(channel.path).parts if "=" not in part)

    named = sum(part_named(name(file)) is not None for file in files)
    return own_part(channel, files, name) if channel.name in _PARTS and 2 * named > len(files) else list(files)
