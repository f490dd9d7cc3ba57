"""File locks. Cloud mounts have none, and there a lock is simply not held."""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False, wait: float = math.inf) -> Iterator[None]:
    """Lock a folder, or a file that is made if it is missing. After `wait` seconds, raises BlockingIOError."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _acquire(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, time.monotonic() + wait)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Data workers that were forked hold the descriptor too.
        os.close(descriptor)


def _acquire(descriptor: int, kind: int, until: float) -> None:
    while True:
        try:
            return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= until:
                raise
            time.sleep(0.05)
        except OSError:
            return None
