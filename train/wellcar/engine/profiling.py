"""Record a few steps with torch's profiler, and log the trace as an artifact."""

import contextlib
from collections.abc import Iterator

from torch import profiler

from wellcar.engine.callbacks import Callback, Run
from wellcar.job import console
from wellcar.journal.writer import Journal

FILE_NAME = "profile.json.gz"
# The first steps compile, and grow the allocator's cache.
_SKIPPED, _RECORDED = 5, 3


class Profile(Callback):
    def __init__(self, journal: Journal, total_steps: int | None, on_gpu: bool) -> None:
        self._journal, self._total = journal, total_steps
        activities = [profiler.ProfilerActivity.CPU, *([profiler.ProfilerActivity.CUDA] if on_gpu else [])]
        self._profiler = profiler.profile(activities=activities, record_shapes=True, acc_events=True)
        self._after = 0
        self._recording = self._done = False

    def on_start(self, run: Run) -> None:
        self._after = run.step + _SKIPPED
        if self._total:
            self._after = max(run.step, min(self._after, self._total - _RECORDED))
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step == self._after:
            self._recording = True
            self._profiler.start()
        elif self._recording and run.step in (self._after + _RECORDED, self._total):
            self._stop()
            self._write(run.step)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._recording:
                self._stop()
            if not self._done:
                console.warn("Training ended before the steps that were to be profiled, so there is no trace.")

    def _stop(self) -> None:
        self._recording = False
        self._profiler.stop()

    def _write(self, step: int) -> None:
        path, self._done = self._journal.path.with_name(FILE_NAME), True
        try:
            self._profiler.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            console.warn(f"Cannot write {path}: {error}")
            return
        self._journal.artifact(path)
        console.say(f"Profile of steps {self._after + 1} to {step}: {path}")
