"""Turn SIGTERM and SIGINT into a request that the loop honours at its next step boundary."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from wellcar.base.heartbeat import Heartbeat, Phase


class Stopped(BaseException):
    """Unwinds the loop from a point at which its state can be saved."""


class StopRequest:
    def __init__(self, heartbeat: Heartbeat, supervised: bool, alone: bool) -> None:
        self.signal = 0
        self.since = 0.0
        """The monotonic time of the first signal."""
        self._heartbeat, self._supervised, self._alone = heartbeat, supervised, alone

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread may have handlers, and a Trainer in someone's own Ray trial runs on another.
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_IGN if self._supervised else handler or signal.SIG_DFL)

    def _handle(self, number: int, _frame: Any) -> None:
        again, self.signal = bool(self.signal), self.signal or number
        self.since = self.since or time.monotonic()
        if again and not self._supervised and number == signal.SIGINT:
            raise KeyboardInterrupt
        # The supervisor repeats its signal. A batch that is still loading then is not waited for: between two steps
        # the state is whole. With several ranks the others may be in the step already.
        if again and self._supervised and self._alone and self._heartbeat.phase == Phase.LOADING_A_BATCH:
            self._heartbeat.beat(Phase.SAVING)
            raise Stopped
