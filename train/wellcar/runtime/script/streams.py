"""Pass on one of a script's output streams, without its secrets, and keep its last lines."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Callable

from wellcar.job.secrets import scrub

_LONGEST_LINE = 1 << 16
_KEPT_LINES = 500
_KEPT_CHARACTERS = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Stream:
    def __init__(self, descriptor: int, listener: Callable[[str], None] | None) -> None:
        self._descriptor, self._listener = descriptor, listener
        self._line, self._shown = b"", 0
        self._tail: deque[str] = deque(maxlen=_KEPT_LINES)
        self._spoke = False

    def take(self, data: bytes) -> None:
        """Whole lines go out together, so that those of several ranks do not mix and no secret is cut in two."""
        self._spoke, self._line = True, self._line + data
        end = max(self._line.rfind(b"\n"), self._line.rfind(b"\r")) + 1
        self._pass(end or (len(self._line) if len(self._line) > _LONGEST_LINE else 0))

    def flush(self) -> None:
        """Show a line that is not finished, such as a progress bar."""
        self._write(self._line[self._shown :])
        self._shown = len(self._line)

    def close(self) -> None:
        if self._line:
            self.take(b"\n")

    def spoke(self) -> bool:
        """Since the last call."""
        spoke, self._spoke = self._spoke, False
        return spoke

    def tail(self) -> list[str]:
        return [scrub(line) for line in self._tail]

    def _pass(self, end: int) -> None:
        if not end:
            return
        whole, self._line = self._line[:end], self._line[end:]
        self._write(whole[self._shown :])
        self._shown = 0
        text = _COLOUR.sub("", whole.decode(errors="replace")).replace("\r\n", "\n")
        if self._listener:
            self._listener(text)
        # A progress bar's states, which end in a carriage return, would crowd out the rest.
        self._tail.extend(line.rpartition("\r")[2][:_KEPT_CHARACTERS] for line in text.split("\n")[:-1])

    def _write(self, data: bytes) -> None:
        data = data and scrub(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        with contextlib.suppress(OSError):  # A reader that has gone away is no reason to lose a job.
            while data:
                data = data[os.write(self._descriptor, data) :]
