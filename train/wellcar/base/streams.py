"""Keep whoever reads stdout and stderr from holding up a job, or any process that it starts.

The job writes to a pipe or a terminal of our own. One thread empties that into a backlog, and another offers the
backlog to the real reader.
"""

import contextlib
import os
import select
import stat
import subprocess
import sys
import tempfile
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator

_IN_MEMORY = 8 << 20
_ON_DISK = 256 << 20
# A reader that has taken nothing for this long is not waited for.
_PATIENCE_SECONDS = 10
# What a stop keeps back for the exit itself, and what the last lines get however late it is.
_EXIT_SECONDS = 1.0
_LAST_SECONDS = 0.2
_POLL = 0.05


def open_closed() -> None:
    """Or the next file to be opened would take the place of a closed stream, and be printed into."""
    for number in (0, 1, 2):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # It gets the lowest free number.
    for name in ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r" if "stdin" in name else "w", errors="replace"))  # noqa: SIM115


@contextlib.contextmanager
def forwarded(left: Callable[[], float | None]) -> Iterator[None]:
    """In the block, no write to descriptor 1 or 2 waits or fails. `left` gives the seconds that a stop has left."""
    # With one way to one reader, the two streams keep their order.
    groups = [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]]
    _flush()
    forwarders = [_Forwarder(numbers) for numbers in groups if _has_reader(numbers[0])]
    try:
        yield
    finally:
        _flush()
        for forwarder in forwarders:
            forwarder.end_input()
        began = time.monotonic()
        while any(forwarder.is_moving() for forwarder in forwarders):
            seconds = left()
            if seconds is not None and seconds < _EXIT_SECONDS and time.monotonic() - began > _LAST_SECONDS:
                break
            time.sleep(0.002)
        for forwarder in forwarders:
            forwarder.close()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _has_reader(number: int) -> bool:
    mode = os.fstat(number).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(number)


class _Backlog:
    """A queue of bytes that moves to the disk as it grows. If it finds no room, the oldest give way to the newest."""

    def __init__(self) -> None:
        self._start_anew()

    def __len__(self) -> int:
        return self._end - self._start

    def add(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._end < _ON_DISK:
                return self._append(data)
        notice = f"\nWarning: {len(self):,} bytes of the log are left out here, since they were not read in time.\n"
        self.clear()
        return self._append(notice.encode() + data)

    def take(self) -> bytes:
        """Whole lines if possible, and no more than a pipe takes at once, since others may write to it too."""
        self._file.seek(self._start)
        data = self._file.read(min(len(self), select.PIPE_BUF))
        data = data[: data.rfind(b"\n") + 1 or None]
        self._start += len(data)
        if not self:
            self.clear()
        return data

    def leave_to_cat(self, target: int) -> None:
        """It waits for the reader after we have gone."""
        self._file.rollover()
        self._file.flush()
        os.lseek(self._file.fileno(), self._start, os.SEEK_SET)
        subprocess.Popen(["cat"], stdin=self._file, stdout=target, stderr=subprocess.DEVNULL, start_new_session=True)

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self._start_anew()

    def _start_anew(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._start = self._end = 0

    def _append(self, data: bytes) -> None:
        self._file.seek(self._end)
        self._file.write(data)
        self._file.flush()
        self._end += len(data)


class _Forwarder:
    def __init__(self, numbers: list[int]) -> None:
        """Takes the place of the descriptors `numbers`, which lead to the same reader."""
        self._numbers, self._target = numbers, os.dup(numbers[0])
        self._source, inlet = _open_like(self._target)
        self._copy_size()
        for number in numbers:
            os.dup2(inlet, number)
        os.close(inlet)
        self._ended, self._ending = os.pipe()
        self._backlog, self._changed = _Backlog(), threading.Condition()
        self._collecting, self._closed, self._broken = True, False, False
        self._moved = time.monotonic()
        threading.Thread(target=self._collect, name="log in", daemon=True).start()
        self._sender = threading.Thread(target=self._send, name="log out", daemon=True)
        self._sender.start()

    def end_input(self) -> None:
        """The pipe itself may never end, since any process that outlives the job holds it open."""
        with self._changed:
            self._expect_movement()
        os.write(self._ending, b".")

    def is_moving(self) -> bool:
        """Whether there is more to deliver, and a reader who takes it."""
        return self._sender.is_alive() and time.monotonic() - self._moved < _PATIENCE_SECONDS

    def close(self) -> None:
        is_delivered, self._closed = not self._sender.is_alive(), True
        self._sender.join(2 * _POLL)
        with self._changed, contextlib.suppress(OSError):
            if self._backlog:
                self._backlog.leave_to_cat(self._target)
            self._backlog.clear()
        # What Python prints as it exits must not wait for that reader either.
        with open(os.devnull, "wb") as nowhere:
            for number in self._numbers:
                os.dup2(self._target if is_delivered and not self._broken else nowhere.fileno(), number)
        if is_delivered:
            for descriptor in (self._target, self._source, self._ended, self._ending):
                os.close(descriptor)

    def _collect(self) -> None:
        with contextlib.suppress(OSError):
            while self._source in select.select([self._source, self._ended], [], [])[0]:
                if not (data := os.read(self._source, 1 << 16)):
                    break
                self._copy_size()
                with self._changed:
                    self._expect_movement()
                    self._backlog.add(data)
                    self._changed.notify()
        with self._changed:
            self._collecting = False
            self._changed.notify()

    def _send(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or not self._collecting)
                if not self._backlog:
                    return
            if select.select([], [self._target], [], _POLL)[1]:
                with self._changed:
                    data, self._moved = self._backlog.take(), time.monotonic()
                self._write(data)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                time.sleep(_POLL)
            except OSError:  # The reader has gone away, as `head` does.
                self._broken = True
                return

    def _expect_movement(self) -> None:
        """The time in which there was nothing to read is not held against the reader."""
        if not self._backlog:
            self._moved = time.monotonic()

    def _copy_size(self) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(self._source, termios.tcgetwinsize(self._target))


def _open_like(target: int) -> tuple[int, int]:
    """The ends to read and to write. Keys, Ctrl-C among them, still come from the real terminal."""
    if os.isatty(target):
        with contextlib.suppress(OSError):
            source, inlet = os.openpty()
            tty.setraw(inlet)
            return source, inlet
    return os.pipe()
