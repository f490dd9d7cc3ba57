"""Append to a journal. Several processes may do so at once."""

import heapq
import json
import os
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from wellcar.journal.events import Event, Role

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode
_FILES = 8
# The end of a file from torch.save lists its tensors' checksums.
_BYTES = 1 << 16


def event(kind: str, **fields: Any) -> Event:
    return {"kind": kind, "time": int(time.time() * 1000), **fields}


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.users_metrics: set[str] = set()
        """The names that the user's own code has logged through this object."""

    def append(self, kind: str, **fields: Any) -> None:
        self.extend([event(kind, **fields)])

    def extend(self, events: Iterable[Event]) -> None:
        data = "".join(_encode(item) + "\n" for item in events).encode()
        try:
            # One unbuffered write in append mode, so that lines from several processes never mix.
            with open(self.path, "a+b", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    data = b"\n" + data  # Close the line that a kill or a full disk tore.
                while data:
                    data = data[file.write(data) :]
        except OSError as error:
            error.filename = str(self.path)
            raise

    def artifact(self, path: Path, role: Role = "file") -> None:
        known_by = {"stamp": stamp(path)} if role == "model" else {}
        self.append("artifact", path=os.path.relpath(path, self.path.parent), role=role, **known_by)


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
