"""Read W&B's offline `run-*.wandb` files, to learn what an earlier attempt got onto the disk."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The file is a LevelDB log: blocks of fragments, each with a checksum, a length and a kind.
_FILE_HEADER = 7
_BLOCK = 32768
_FRAGMENT = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def records(path: Path) -> Iterator[Any]:
    """Up to where a kill cut the file."""
    from wandb.proto.wandb_internal_pb2 import Record

    with path.open("rb") as file:
        file.seek(_FILE_HEADER)
        data = b""
        while True:
            if (left := -file.tell() % _BLOCK) < _FRAGMENT.size:
                file.seek(left, 1)
            if len(header := file.read(_FRAGMENT.size)) < _FRAGMENT.size:
                return
            _, length, kind = _FRAGMENT.unpack(header)
            if len(fragment := file.read(length)) < length:
                return
            data += fragment
            if kind in (_WHOLE, _LAST):
                yield Record.FromString(data)
                data = b""


def rows(folder: Path, run_id: str) -> Iterator[dict[str, Any]]:
    """Every logged row of a run, over the folders that its attempts made. A nested value is a dict."""
    for path in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        for record in records(path) if path.stem == f"run-{run_id}" else ():
            if record.HasField("history"):
                row: dict[str, Any] = {}
                for item in record.history.item:
                    *outer, name = item.nested_key or [item.key]
                    (row.setdefault(outer[0], {}) if outer else row)[name] = json.loads(item.value_json)
                yield row
