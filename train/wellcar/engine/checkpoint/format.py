"""The checkpoint format: an immutable file, then a manifest with its size and checksum.

It needs no rename, lock or shared disk. A checkpoint without a manifest that matches does not count.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import IO, Any

import torch

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.storage.checkpoint_folder import CheckpointName, checkpoint_names
from wellcar.storage.store import Store, read_bytes, write_bytes

FORMAT_VERSION = 1


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, store: Store, keep: int) -> None:
        self.store, self._keep = store, keep
        self._damaged: set[CheckpointName] = set()
        self._warned = False

    def newest(self, before: int | None = None) -> dict[str, Any] | None:
        """The state in the newest sound checkpoint, of those that are from `before` a step."""
        for name in reversed(checkpoint_names(self.store)):
            if before is not None and name.step >= before:
                continue
            try:
                return self._read(name)
            except _Damaged as reason:
                self._damaged.add(name)
                console.warn(f"Checkpoint {name} in {self.store.location} is damaged, and passed over: {reason}.")
        if self._damaged:
            console.warn("No checkpoint of this job is sound, so it starts over.")
        return None

    def write(self, step: int, state: Mapping[str, Any]) -> str:
        """Returns the new file's name. Older checkpoints are deleted only once this one is whole."""
        older = checkpoint_names(self.store)
        name = CheckpointName(older[-1].serial + 1 if older else 1, step)
        with self.store.write(name.data) as file:
            size, checksum = write_state(state, file)
        manifest = {"format_version": FORMAT_VERSION, "step": step, "bytes": size, "sha256": checksum}
        write_bytes(self.store, name.manifest, json.dumps(manifest).encode())
        console.debug(f"Wrote {name.data}, of {size:,} bytes, to {self.store.location}.")
        kept = [one for one in [*older, name] if one not in self._damaged][-self._keep :]
        self._delete([one for one in older if one not in kept])
        return name.data

    def keep_only_the_newest(self) -> None:
        files = set(self.store.names())
        whole = [name for name in checkpoint_names(self.store) if name not in self._damaged and name.manifest in files]
        self._delete(whole[:-1])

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
