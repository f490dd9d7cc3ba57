"""Record a few steps with torch's profiler, and log the trace as an artifact."""

import contextlib
import gzip
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator

from torch import profiler

from wellcar.base import console
from wellcar.engine.loop import Loop
from wellcar.engine.task import Callback, Run
from wellcar.journal.writer import Journal

FILE_NAME = "profile.json.gz"
# The first steps compile, and grow the allocator's cache.
_SKIPPED, _RECORDED = 5, 3


class Profile(Callback):
    def __init__(self, journal: Journal, loop: Loop) -> None:
        self._journal, self._loop, self._total = journal, loop, loop.length.total_steps
        activities = [profiler.ProfilerActivity.CPU]
        if loop.state.world.device.type == "cuda":
            activities.append(profiler.ProfilerActivity.CUDA)
        self._profiler = profiler.profile(activities=activities, record_shapes=True)
        self._after = 0
        self._recording = self._done = False

    def on_start(self, run: Run) -> None:
        self._after = run.step + _SKIPPED
        if self._total:
            self._after = max(run.step, min(self._after, self._total - _RECORDED))
        self._advance(run.step)

    def on_step(self, run: Run) -> None:
        began = time.monotonic()
        self._advance(run.step)
        self._loop.paused += time.monotonic() - began

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._stop()
            if not self._done:
                console.warn("Training ended before the steps that were to be profiled, so there is no new trace.")

    def _advance(self, step: int) -> None:
        if self._loop.stop.signal:
            return  # A stop's time is for its checkpoint.
        if step == self._after and step != self._total:
            self._recording = True
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Profiler clears events")  # There is only one cycle.
                self._profiler.start()
        elif self._recording and step in (self._after + _RECORDED, self._total):
            self._stop()
            self._write(step)

    def _stop(self) -> None:
        if self._recording:
            self._recording = False
            self._profiler.stop()

    def _write(self, step: int) -> None:
        path, self._done = self._journal.path.with_name(FILE_NAME), True
        try:
            with tempfile.TemporaryDirectory(prefix="wellcar-") as folder:
                self._profiler.export_chrome_trace(f"{folder}/trace.json")
                # torch would compress it at the highest level, while training stands still.
                with open(f"{folder}/trace.json", "rb") as plain, gzip.open(path, "wb", compresslevel=1) as packed:
                    shutil.copyfileobj(plain, packed)
        except (OSError, RuntimeError) as error:
            console.warn(f"Cannot write {path}: {error}")
            return
        self._journal.artifact(path)
        steps = f"steps {self._after + 1} to {step}" if step > self._after + 1 else f"step {step}"
        console.say(f"Profile of {steps}: {path}")
