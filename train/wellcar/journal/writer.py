"""Append to a journal. Several processes may do so at once."""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from wellcar.journal.events import Event, Role
from wellcar.journal.stamp import stamp

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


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
