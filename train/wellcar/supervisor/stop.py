"""The supervisor's side of a stop: note the signal, and when it came."""

import signal
import time
from typing import Any


class Interrupted(KeyboardInterrupt):
    """A stop that came before there was any work to save."""


class Signals:
    def __init__(self) -> None:
        self.number = 0
        self.at = 0.0
        self.impatient = False
        """Ctrl-C was pressed twice."""
        self.interrupts = True
        """Whether a signal breaks off what the supervisor is doing, such as a download."""

    def listen(self) -> None:
        signal.signal(signal.SIGTERM, self._handle)
        signal.signal(signal.SIGINT, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            signal.signal(signal.SIGHUP, self._handle)

    def note(self, number: int) -> None:
        if not self.number:
            self.number, self.at = number, time.monotonic()

    def left(self, timeout: float) -> float | None:
        """The seconds that remain of a stop, if there is one."""
        return max(0.0, self.at + timeout - time.monotonic()) if self.number else None

    def _handle(self, number: int, _frame: Any) -> None:
        # A launcher can pass on the same Ctrl-C that the terminal has just sent.
        self.impatient |= number == self.number == signal.SIGINT and time.monotonic() - self.at > 0.2
        self.note(number)
        if self.interrupts:
            self.interrupts = False
            raise Interrupted
