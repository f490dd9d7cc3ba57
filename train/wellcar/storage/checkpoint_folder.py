"""What lies in a job's own subfolder of the checkpoint folder. No other file knows these names."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.job.fingerprint import Identity
from wellcar.journal.events import Event
from wellcar.storage.store import FolderStore, Store, open_store, read_bytes, write_bytes

_IDENTITY = "job.json"
_CHECKPOINT = re.compile(r"step-(\d+)-(\d+)\.(?:pt|json)")
_SEGMENT = re.compile(r"journal-(\d{12})-(\d{12})-([0-9a-f]{8})\.jsonl")
_MOST_COMPARED = 20
# A script's trainings each have a subfolder, in which one file says whether that training has ended.
_TRAINING = "training-"
TRAINING_STATE = "state"
FIRST_RANDOM_STATE = "first-random-state.pt"


class CheckpointName(NamedTuple):
    serial: int
    """It orders the checkpoints: one step can be saved twice, before and after its epoch is evaluated."""
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:09d}-{self.serial:05d}"

    @property
    def data(self) -> str:
        return f"{self}.pt"

    @property
    def manifest(self) -> str:
        return f"{self}.json"


class SegmentName(NamedTuple):
    """That of a piece of the journal."""

    start: int
    end: int
    checksum: str

    @classmethod
    def of(cls, start: int, data: bytes) -> "SegmentName":
        return cls(start, start + len(data), hashlib.sha256(data).hexdigest()[:8])

    def __str__(self) -> str:
        return f"journal-{self.start:012d}-{self.end:012d}-{self.checksum}.jsonl"


def job_store(location: str, identity: Identity, script: bool = False) -> Store:
    """A script owns its checkpoint folder, so what continues its run is hidden there."""
    root = open_store(location)
    return (root.child(".wellcar") if script else root).child(identity.fingerprint)


def local_checkpoints(scratch: Path) -> Path:
    """Those that serve only while the job runs, for a restart or a rewind."""
    return scratch / "local-checkpoints"


def checkpoint_names(store: Store) -> list[CheckpointName]:
    """The oldest first, whole or not."""
    return _checkpoints_among(store.names())


def whole_checkpoints(store: Store) -> list[CheckpointName]:
    names = set(store.names())
    return [one for one in _checkpoints_among(names) if {one.data, one.manifest} <= names]


def _checkpoints_among(files: Iterable[str]) -> list[CheckpointName]:
    matches = filter(None, map(_CHECKPOINT.fullmatch, files))
    return sorted({CheckpointName(int(match[2]), int(match[1])) for match in matches})


def training_folder(kind: str, start: str) -> str:
    return f"{_TRAINING}{kind}-{start}"


def trainings(store: Store) -> list[str]:
    return [name for name in store.names() if name.startswith(_TRAINING) and store.child(name).names()]


def delete_trainings(store: Store) -> None:
    for folder in map(store.child, trainings(store)):
        for name in folder.names():
            folder.delete(name)


def find_checkpoints(folder: Path, identity: Identity) -> Store | None:
    """This job's, among an earlier run's outputs."""
    found = (place for depth in ("", "*/", "*/*/") for place in folder.glob(depth + identity.fingerprint))
    return next(filter(whole_checkpoints, (FolderStore(str(place)) for place in found)), None)


def copy_checkpoints(earlier: Store, store: Store) -> None:
    """Unless this run has got to one of its own. The earlier run's journal stays its own."""
    if whole_checkpoints(store):
        return
    console.say(f"Copying this job's checkpoints from {earlier.location}.")
    if not (whole := whole_checkpoints(earlier)):
        raise UserError(f"resume_from: {earlier.location} holds no whole checkpoint to go on from.")
    for name in [*(one.data for one in whole), *(one.manifest for one in whole)]:
        with earlier.read(name) as source:
            store.copy(source, name)


def hand_over(scratch: Path, store: Store) -> None:
    """Give a job's store the local checkpoints that are newer than its own, before `scratch` is deleted."""
    root = FolderStore(str(local_checkpoints(scratch)))
    for name in root.names():
        local, target = root.child(name), store.child(name) if name.startswith(_TRAINING) else store
        # A kill may have left a manifest empty.
        own = [one for one in whole_checkpoints(local) if read_bytes(local, one.manifest)][-1:]
        if own and own > whole_checkpoints(target)[-1:]:
            for file in (own[0].data, own[0].manifest):
                with local.read(file) as source:
                    target.copy(source, file)


def has_begun(store: Store) -> bool:
    return _IDENTITY in store.names()


def stored_identity(store: Store) -> str:
    return read_bytes(store, _IDENTITY).decode()


def save_identity(identity: Identity, store: Store) -> None:
    if not has_begun(store):
        write_bytes(store, _IDENTITY, identity.to_json().encode())


def say_what_differs(identity: Identity, locations: Iterable[str]) -> None:
    """If this job is new, but others have checkpoints in `locations`, name how it differs from the nearest."""
    found = []
    with contextlib.suppress(OSError):
        for root in map(open_store, locations):
            names = root.names()
            if identity.fingerprint in names:
                return
            for name in names[:_MOST_COMPARED]:
                with contextlib.suppress(OSError, ValueError, KeyError):
                    found.append(identity.differences(read_bytes(root.child(name), _IDENTITY).decode()))
    if found:
        nearest = min(found, key=len)
        console.say(f"This is a new job, so it starts fresh: {', '.join(nearest)}. Other checkpoints stay.")


def start_over(store: Store, job_name: str | None = None) -> None:
    """Empty a job's store, once for each platform job: a pre-empted one is restarted with the same name and flags."""
    mark = job_name and f"fresh-{hashlib.sha256(job_name.encode()).hexdigest()[:16]}"
    if mark not in (names := store.names()):
        delete_trainings(store)
        for name in names:
            if not name.startswith(_TRAINING):
                store.delete(name)
        if mark:
            write_bytes(store, mark, b"")


def segment_names(store: Store) -> list[SegmentName]:
    matches = filter(None, map(_SEGMENT.fullmatch, store.names()))
    return sorted(SegmentName(int(match[1]), int(match[2]), match[3]) for match in matches)


def restore_segments(store: Store, journal: Path) -> None:
    """Write the stored history to `journal`. Pieces that are no part of it are deleted."""
    names = segment_names(store)
    unused = set(names)
    with journal.open("wb") as file:
        for name, data in _longest(store, names):
            file.write(data)
            unused.remove(name)
    with contextlib.suppress(OSError):  # Some roles may not delete.
        for name in unused:
            store.delete(str(name))


def stored_events(store: Store, kinds: Sequence[str]) -> list[Event]:
    """Those of the stored journal. Unlike `restore_segments`, this changes nothing."""
    marks, events = tuple(f'{{"kind":"{kind}"'.encode() for kind in kinds), []
    for _, data in _longest(store, segment_names(store)):
        for line in data.splitlines():
            if line.startswith(marks):
                with contextlib.suppress(ValueError):
                    events.append(json.loads(line))
    return events


def _longest(store: Store, names: Sequence[SegmentName]) -> Iterator[tuple[SegmentName, bytes]]:
    """The pieces that lead furthest from the start, up to a gap or a damaged one."""
    reach: dict[int, int] = {}
    starting: dict[int, list[SegmentName]] = {}
    for name in reversed(names):
        reach[name.start] = max(reach.get(name.start, 0), reach.get(name.end, name.end))
        starting.setdefault(name.start, []).append(name)
    place = 0
    while choices := starting.get(place):
        name = max(choices, key=lambda name: reach.get(name.end, name.end))
        choices.remove(name)
        with contextlib.suppress(FileNotFoundError):
            if SegmentName.of(place, data := read_bytes(store, str(name))) == name:
                yield name, data
                place = name.end
