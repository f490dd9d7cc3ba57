"""Keep a journal with the checkpoints, as immutable pieces, so that another machine can continue it."""

import hashlib
import re
import shutil
from pathlib import Path

from wellcar.base import console
from wellcar.storage.store import FolderStore, Store, read_bytes, write_bytes

_NAME = re.compile(r"journal-(\d{12})-(\d{12})-([0-9a-f]{8})\.jsonl")
_MOST_BYTES = 16 << 20


def save_segments(journal: Path, store: Store) -> None:
    """Store the whole lines that have been appended since the last call."""
    start = max((end for _, end, _ in _segments(store)), default=0)
    with journal.open("rb") as file:
        file.seek(start)
        while data := b"".join(line for line in file.readlines(_MOST_BYTES) if line.endswith(b"\n")):
            write_bytes(store, f"journal-{start:012d}-{start + len(data):012d}-{_checksum(data)}.jsonl", data)
            start += len(data)
            file.seek(start)


def restore_segments(store: Store, journal: Path) -> None:
    """Write the stored history to `journal`, up to the first gap. Pieces beyond a gap are deleted."""
    with journal.open("wb") as file:
        for start, _, name in _segments(store):
            data = read_bytes(store, name) if start == file.tell() else None
            if data is not None and name.endswith(f"-{_checksum(data)}.jsonl"):
                file.write(data)
            else:
                store.delete(name)


def _segments(store: Store) -> list[tuple[int, int, str]]:
    return sorted((int(match[1]), int(match[2]), name) for name in store.names() if (match := _NAME.fullmatch(name)))


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def find_checkpoints(folder: Path, fingerprint: str) -> FolderStore | None:
    for depth in ("", "*/", "*/*/"):
        for manifest in folder.glob(f"{depth}{fingerprint}/step-*.json"):
            return FolderStore(str(manifest.parent))
    return None


def adopt_checkpoints(earlier: FolderStore, store: Store) -> None:
    """Copy them, unless this run has got to one of its own. The earlier run's journal stays its own."""
    if any(name.startswith("step-") and name.endswith(".json") for name in store.names()):
        return
    console.say(f"Copying this job's checkpoints from {earlier.location}.")
    names = [name for name in earlier.names() if name.startswith("step-")]
    for name in sorted(names, key=lambda name: name.endswith(".json")):
        with earlier.read(name) as source, store.write(name) as copy:
            shutil.copyfileobj(source, copy)
