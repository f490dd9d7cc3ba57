"""Recognise a model folder later. Jobs can share one, and a journal that has moved can point at a stranger's."""

import heapq
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

_FILES = 8
# The end of a file from torch.save lists its tensors' checksums.
_BYTES = 1 << 16


def stamp(folder: Path) -> dict[str, int]:
    """For each of the largest files, a checksum of its start, middle and end."""
    try:
        files = heapq.nlargest(_FILES, filter(Path.is_file, folder.rglob("*")), key=os.path.getsize)
        return {file.relative_to(folder).as_posix(): _checksum(file) for file in files}
    except OSError:
        return {}


def matches(folder: Path, earlier: Mapping[str, int]) -> bool:
    return all((folder / name).is_file() and _checksum(folder / name) == value for name, value in earlier.items())


def _checksum(path: Path) -> int:
    size, value = path.stat().st_size, 0
    with path.open("rb") as file:
        for start in (0, size // 2, max(0, size - _BYTES)):
            file.seek(start)
            value = zlib.crc32(file.read(_BYTES), value)
    return value
