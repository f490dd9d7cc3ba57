"""Named, immutable files. Cloud mounts have no rename or lock, so a store needs neither."""

import contextlib
import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from wellcar.job.channel import is_marker
from wellcar.storage.background import note_progress
from wellcar.storage.s3 import S3Store, is_s3


class Store(Protocol):
    """Failures are OSErrors that name the file; a missing one is FileNotFoundError."""

    @property
    def location(self) -> str: ...

    def child(self, name: str) -> "Store": ...

    def names(self) -> list[str]:
        """The files and subfolders directly inside, without upload markers."""

    def read(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A seekable file."""

    def write(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """A file that is durable once the block has ended."""

    def copy(self, source: IO[bytes], name: str) -> None:
        """Write a whole file from the local disk. It stays open."""

    def delete(self, name: str) -> None: ...


@dataclass(frozen=True)
class FolderStore:
    location: str
    durable: bool = True
    """Whether its files must outlive the machine, and not only a process."""

    def child(self, name: str) -> "FolderStore":
        return FolderStore(os.path.join(self.location, name), self.durable)

    def names(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.location) if not is_marker(name))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> IO[bytes]:
        return Path(self.location, name).open("rb")

    @contextlib.contextmanager
    def write(self, name: str) -> Iterator[IO[bytes]]:
        path = Path(self.location, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file:
                yield file
                file.flush()
                if self.durable:
                    _sync(file)
        except BaseException as error:
            with contextlib.suppress(OSError):
                path.unlink()  # Half a file only takes up a disk that may be full.
            if isinstance(error, OSError):
                error.filename = str(path)
            raise

    def copy(self, source: IO[bytes], name: str) -> None:
        source.seek(0)
        with self.write(name) as file:
            while block := source.read(1 << 22):
                file.write(block)
                note_progress()

    def delete(self, name: str) -> None:
        Path(self.location, name).unlink(missing_ok=True)


def _sync(file: IO[bytes]) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        # Some mounts have no such call, and upload a file when it is closed.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def open_store(location: str) -> Store:
    return S3Store(location.rstrip("/")) if is_s3(location) else FolderStore(location)


def read_bytes(store: Store, name: str) -> bytes:
    with store.read(name) as file:
        return file.read()


def write_bytes(store: Store, name: str, data: bytes) -> None:
    with store.write(name) as file:
        file.write(data)
