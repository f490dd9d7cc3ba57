"""Whether a model's upload is moving.

No client reports its progress, and W&B's uploads from another process. So this reads the kernel's count of the bytes
that the courier and its children read and write.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.5
# Logs, receipts and heartbeats take far longer than the default tracking_timeout to add up to this.
_STRIDE = 1 << 20
# A client hashes, copies and sends a file, and each pass counts. Beyond this many, it is only trying again.
_PASSES = 16


class Progress:
    """`note` is given the `time.monotonic()` at which bytes last moved."""

    def __init__(self, note: Callable[[float], None], children: bool) -> None:
        self._note, self._children = note, children
        self._moved_at = 0.0
        self._moved = self._furthest = 0

    @contextlib.contextmanager
    def watching(self, model: Path) -> Iterator[None]:
        """Around one try. If it fails, its progress is taken back, unless it came much further than any before it."""
        own = psutil.Process()
        processes = [own, *(own.children(recursive=True) if self._children else ())]
        size = sum(file.stat().st_size for file in model.rglob("*") if file.is_file())
        before, self._moved, over = self._moved_at, 0, threading.Event()
        arguments = (processes, _count(processes), _PASSES * size, over)
        watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
        watcher.start()
        try:
            try:
                yield
            finally:
                over.set()
                watcher.join()
        except Exception:
            if self._moved <= 2 * self._furthest:
                self._set(before)
            self._furthest = max(self._furthest, self._moved)
            raise

    def _watch(self, processes: list[psutil.Process], start: int, most: int, over: threading.Event) -> None:
        ended = False
        while not ended and self._moved < most:
            ended = over.wait(_SAMPLE_SECONDS)
            if (moved := min(_count(processes) - start, most)) >= self._moved + _STRIDE:
                self._moved = moved
                self._set(time.monotonic())

    def _set(self, moved_at: float) -> None:
        self._moved_at = moved_at
        self._note(moved_at)


def _count(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # Only Linux has these counts.
            counts = process.io_counters()
            # A copy between disks is one long call, during which only `write_bytes` grows.
            total += counts.read_chars + counts.write_chars + counts.write_bytes
    return total
