"""Where the wall clock goes. The supervisor looks at rank 0's heartbeat as it polls, so training pays nothing."""

import contextlib
import time
from collections import defaultdict

import psutil

from wellcar.base.heartbeat import Phase
from wellcar.journal.writer import Journal

_SHARES = {
    Phase.LOADING_A_BATCH: "data",
    Phase.TRAINING: "training",
    Phase.SCORING: "evaluation",
    Phase.ENDING_AN_EPOCH: "evaluation",
    Phase.SAVING: "saving",
    Phase.RUNNING_A_SCRIPT: "script",
}
# A kill loses what has not been noted: at most this share of the time so far, within these seconds.
_UNNOTED, _SOONEST, _LATEST = 0.005, 2, 60


def _age() -> float:
    """Of this process. Linux gives its start in seconds since the boot, and the boot only to the second."""
    age: float = time.time() - psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):
        age += time.clock_gettime(time.CLOCK_BOOTTIME) - (time.time() - psutil.boot_time())
    return max(0.0, age)


class Clock:
    """It starts with this process."""

    def __init__(self) -> None:
        self._journal: Journal | None = None
        self._origin = self._looked = time.monotonic() - (age := _age())
        self._began, self._due = int((time.time() - age) * 1000), 0.0
        self._seconds: dict[str, float] = defaultdict(float)
        self._since_progress: dict[str, float] = defaultdict(float)
        self._before_training = self._share = "start-up"
        self._furthest = 0

    def report_to(self, journal: Journal, interrupted_at: int | None) -> None:
        """`interrupted_at` is the furthest step of the run, if it was started before and did not finish."""
        self._journal = journal
        if interrupted_at is not None:
            self._furthest = interrupted_at
            self._before_training = self._share = "recovery"

    def see(self, phase: Phase, step: int, progressed: bool) -> None:
        self._furthest = max(self._furthest, step)
        if phase not in _SHARES:
            self._share = self._before_training  # With the first step, which may compile for many minutes.
        else:
            self._share = "work done twice" if step < self._furthest else _SHARES[phase]
        self._look()
        if progressed:
            self._settle()
        if self._looked > self._due:
            self._note()

    def fault(self) -> None:
        """The time since the last progress, such as the whole of a stall, was no work."""
        self._look()
        self._since_progress = defaultdict(float, recovery=sum(self._since_progress.values()))
        self._before_training = self._share = "recovery"
        self.close()

    def close(self) -> None:
        self._look()
        self._settle()
        self._note()

    def _look(self) -> None:
        now = time.monotonic()
        self._since_progress[self._share] += now - self._looked
        self._looked = now

    def _settle(self) -> None:
        while self._since_progress:
            share, seconds = self._since_progress.popitem()
            self._seconds[share] += seconds

    def _note(self) -> None:
        self._due = self._looked + min(_LATEST, max(_SOONEST, _UNNOTED * (self._looked - self._origin)))
        if self._journal:
            seconds = {share: round(value, 3) for share, value in self._seconds.items()}
            with contextlib.suppress(OSError):  # The worker will report a full disk.
                self._journal.append("clock", began=self._began, step=self._furthest, seconds=seconds)
