"""The checkpoint format: an immutable file, then a manifest with its size and checksum.

It needs no rename, lock or shared disk. A checkpoint without a manifest that matches does not count.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.storage.background import Call, reason
from wellcar.storage.checkpoint_folder import CheckpointName, checkpoint_names, whole_checkpoints
from wellcar.storage.store import FolderStore, Store, read_bytes, write_bytes

FORMAT_VERSION = 1
LOCAL_KEPT = 2
# With a sound local checkpoint at hand, this is how long a silent store is waited for: to list, and to read.
LISTING_SECONDS, _READING_SECONDS = 5, 120
_LOOKING_BACK_SECONDS = 120


class _Damaged(Exception):
    pass


class _Found(NamedTuple):
    name: CheckpointName
    state: dict[str, Any]


class Written(NamedTuple):
    """A checkpoint on the local disk. Its file is open, so it may be deleted meanwhile."""

    file: IO[bytes]
    manifest: bytes


class Checkpoints:
    """Those in a store, and perhaps in a `local` folder too. One series of serial numbers orders them all."""

    def __init__(self, store: Store, keep: int, local: Path | None = None) -> None:
        self.store, self.keep = store, keep
        self.local: Checkpoints | None = (
            Checkpoints(FolderStore(str(local), durable=False), LOCAL_KEPT) if local else None
        )
        self.store_is_behind = False
        """Whether `newest` has found a local checkpoint that the store lacks."""
        self._serial = 0
        self._damaged: set[CheckpointName] = set()
        self._last_read: CheckpointName | None = None
        self._warned = False

    def newest(self, before: int | None = None) -> dict[str, Any] | None:
        """The state in the sound checkpoint that was written last, of those that are from `before` a step."""
        found = None
        if local := self.local:
            # A kill often tears a local one, which is not worth a warning.
            found = local._find(whole_checkpoints(local.store), before)
            self._count(checkpoint_names(local.store))
        if found:
            return self._unless_the_store_has_newer(found, before).state
        if before is not None:
            # A job that goes back has other ways, so a silent store must not hold it.
            names = Call(lambda: checkpoint_names(self.store)).result(self.store.location, _LOOKING_BACK_SECONDS)
        else:
            names = checkpoint_names(self.store)
        found = self._find(self._count(names), before)
        if not found and self._damaged and before is None:
            console.warn("No checkpoint of this job is sound, so it starts over.")
        return found.state if found else None

    def next_name(self, step: int) -> CheckpointName:
        self._serial += 1
        return CheckpointName(self._serial, step)

    def write(self, step: int, state: Mapping[str, Any]) -> str:
        return self.put(self.next_name(step), state)

    def put(self, name: CheckpointName, source: Mapping[str, Any] | Written) -> str:
        """Returns the new file's name. Older checkpoints are deleted only once this one is whole."""
        names = checkpoint_names(self.store)
        if names and names[-1].serial > max(self._serial, name.serial):
            # The store could not be read at the start, or another copy of the job writes to it.
            self._count(names)
            name = self.next_name(name.step)
        if isinstance(source, Written):
            self.store.copy(source.file, name.data)
            manifest = source.manifest
        else:
            with self.store.write(name.data) as file:
                size, checksum = write_state(source, file)
            fields = {"format_version": FORMAT_VERSION, "step": name.step, "bytes": size, "sha256": checksum}
            manifest = json.dumps(fields).encode()
        write_bytes(self.store, name.manifest, manifest)
        self._serial = max(self._serial, name.serial)
        console.debug(f"Wrote {name.data} to {self.store.location}.")
        with contextlib.suppress(OSError):
            kept = [one for one in self._sound() if one <= name][-self.keep :]
            self._delete([one for one in names if one < name and one not in kept])
        return name.data

    def open(self, name: CheckpointName) -> Written:
        """Of a folder. The caller closes the file."""
        manifest = read_bytes(self.store, name.manifest)
        return Written(Path(self.store.location, name.data).open("rb"), manifest)

    def keep_only_the_newest(self) -> None:
        if self.local:
            self.local.keep_only_the_newest()
        self._delete(self._sound()[:-1])

    def make_room(self) -> None:
        """For the next one. The newest stays, and so does one that the job may have gone back to."""
        self._delete([name for name in self._sound()[:-1] if name != self._last_read])

    def delete_all(self) -> None:
        self._delete(checkpoint_names(self.store))

    def _sound(self) -> list[CheckpointName]:
        return [name for name in whole_checkpoints(self.store) if name not in self._damaged]

    def _count(self, names: list[CheckpointName]) -> list[CheckpointName]:
        self._serial = max([self._serial, *(name.serial for name in names)])
        return names

    def _find(self, names: list[CheckpointName], before: int | None) -> _Found | None:
        for name in reversed(names):
            if before is not None and name.step >= before:
                continue
            try:
                found, self._last_read = _Found(name, self._read(name)), name
                return found
            except _Damaged as cause:
                self._damaged.add(name)
                console.warn(f"Checkpoint {name} in {self.store.location} is damaged, and passed over: {cause}.")
        return None

    def _unless_the_store_has_newer(self, local: _Found, before: int | None) -> _Found:
        location, self.store_is_behind = self.store.location, True
        try:
            names = self._count(Call(lambda: whole_checkpoints(self.store)).result(location, LISTING_SECONDS))
            later = [name for name in names if name > local.name]
            found = Call(lambda: self._find(later, before)).result(location, _READING_SECONDS)
        except OSError as error:
            console.warn(f"Cannot read the checkpoints in {location}: {reason(error)}. Going on from a local one.")
            return local
        self.store_is_behind = not found and local.name not in names
        return found or local

    def _delete(self, names: list[CheckpointName]) -> None:
        """A role that may write to S3 often may not delete there. That costs space, and must not cost the job."""
        try:
            for name in names:
                self.store.delete(name.manifest)
                self.store.delete(name.data)
        except OSError as error:
            if not self._warned:
                console.warn(f"Old checkpoints stay, since {error.filename} cannot be deleted: {error.strerror}.")
            self._warned = True

    def _read(self, name: CheckpointName) -> dict[str, Any]:
        try:
            manifest = json.loads(read_bytes(self.store, name.manifest))
            version, size, checksum = int(manifest["format_version"]), manifest["bytes"], manifest["sha256"]
        except FileNotFoundError:
            raise _Damaged("its manifest is missing") from None
        except (ValueError, KeyError, TypeError):
            raise _Damaged("its manifest is unreadable") from None
        check_version(version, f"{self.store.location}/{name.data}")
        try:
            with self.store.read(name.data) as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != checksum:  # type: ignore[arg-type]
                    found = file.tell()
                    raise _Damaged("its checksum differs" if found == size else f"it has {found} of {size} bytes")
                file.seek(0)
                return read_state(file)
        except FileNotFoundError:
            raise _Damaged("its data file is missing") from None


def check_version(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{where} has format {version}, from a newer wellcar. Upgrade, or start over with --fresh.")


def write_state(state: Mapping[str, Any], file: IO[bytes]) -> tuple[int, str]:
    """Returns the size and SHA-256 of what was written."""
    tap = _Tap(file)
    try:
        torch.save({"format_version": FORMAT_VERSION, **state}, tap)  # type: ignore[arg-type]
    except RuntimeError:
        if tap.error:
            raise tap.error from None  # torch hides a full disk behind a complaint about positions.
        raise
    return tap.size, tap.digest.hexdigest()


def read_state(file: IO[bytes]) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    return state


class _Tap:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.flush = file, file.flush
        self.digest, self.size = hashlib.sha256(), 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self.size += len(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise
