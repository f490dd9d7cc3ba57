"""Blocks of streamed files on this host's disk, for all of its ranks and within a limit.

What came first stays, and nothing is evicted: epochs are shuffled, so no block is likelier to be read than another.
"""

import contextlib
import fcntl
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

_PAGE = 4096
# For checkpoints and logs, which matter more.
_KEEP_FREE = 1 << 28
_USUAL_LIMIT = 2 * 10**9


def usual_limit(folder: Path) -> int:
    return min(_USUAL_LIMIT, shutil.disk_usage(folder).free // 10)


class BlockCache:
    """It never fails: a block that cannot be kept or read is fetched again."""

    def __init__(self, folder: Path, limit: int) -> None:
        # The nodes of a sweep's cluster share a disk, whose locks may hold only within a node.
        self._folder, self._limit = folder / socket.gethostname(), limit

    def get(self, name: str, size: int) -> bytes | None:
        with contextlib.suppress(OSError):
            block = (self._folder / name).read_bytes()
            if len(block) == size:
                return block
        return None

    def put(self, name: str, block: bytes) -> None:
        # A file takes whole pages, and its name may take another of the folder's.
        cost = -(-len(block) // _PAGE) * _PAGE + _PAGE
        # The two folders and the count.
        room = self._limit - 3 * _PAGE - cost
        if room < 0:
            return
        with contextlib.suppress(OSError), self._locked_count() as count:
            used = int.from_bytes(os.pread(count, 8, 0))
            if used > room or (self._folder / name).exists():
                return
            if shutil.disk_usage(self._folder).free - cost < _KEEP_FREE:
                return
            # A writer that is killed leaves this one file, which no reader opens and the next writer replaces.
            partial = self._folder / "partial"
            try:
                partial.write_bytes(block)
                os.pwrite(count, (used + cost).to_bytes(8), 0)
                partial.rename(self._folder / name)
            finally:
                partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked_count(self) -> Iterator[int]:
        """The file that holds the bytes in use. Unlike `base.locks`, this fails on a disk that has no locks."""
        self._folder.parent.mkdir(exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        descriptor = os.open(self._folder / "used", os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not unlock it, if a data worker was forked in the meantime.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield descriptor
