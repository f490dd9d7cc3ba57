"""Callbacks that look inside training: histograms of gradients and weights, and a trace from torch's profiler."""

import contextlib
import gzip
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import profiler

from wellcar.base import console
from wellcar.engine.loop import Loop
from wellcar.engine.task import Callback, Run
from wellcar.journal.writer import Journal
from wellcar.settings.schema import TrackingSettings

_BINS = 64
# Counting takes some 30 bytes a value, which a full GPU cannot spare for a whole embedding.
_AT_ONCE = 1 << 20
FILE_NAME = "profile.json.gz"
# The first steps compile, and grow the allocator's cache.
_SKIPPED, _RECORDED = 5, 3


def histogram_callbacks(settings: TrackingSettings, journal: Journal) -> list[Callback]:
    return (
        []
        if settings.wandb_watch == "none"
        else [_Histograms(journal, settings.wandb_watch, settings.wandb_watch_every)]
    )


@dataclass
class _Histograms(Callback):
    journal: Journal
    what: str
    every: int

    def on_step(self, run: Run) -> None:
        if run.step % self.every:
            return
        values = {}
        for name, parameter in run.model.named_parameters():
            if self.what != "weights" and parameter.grad is not None:
                values[f"gradients/{name}"] = _histogram(parameter.grad)
            if self.what != "gradients":
                values[f"parameters/{name}"] = _histogram(parameter)
        self.journal.append("histograms", step=run.step, values={name: item for name, item in values.items() if item})


def _histogram(tensor: torch.Tensor) -> dict[str, Any] | None:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()  # Only rank 0 is here, so a sharded tensor cannot be gathered.
    micro_batches = (tensor.coalesce().values() if tensor.is_sparse else tensor).flatten().split(_AT_ONCE)
    bounds = [float(bound) for values in map(_finite, micro_batches) if len(values) for bound in values.aminmax()]
    if not bounds:
        return None
    low, high = min(bounds), max(bounds)
    if low == high:
        low, high = low - 0.5, high + 0.5
    counts = torch.zeros(_BINS, dtype=torch.long)
    for values in map(_finite, micro_batches):
        bins = ((values - low) * (_BINS / ((high - low) or 1))).long().clamp_(0, _BINS - 1)
        # Unlike histc, bincount is allowed on a GPU when deterministic algorithms are asked for.
        counts += bins.bincount(minlength=_BINS).cpu()
    return {"counts": counts.tolist(), "low": low, "high": high}


def _finite(values: torch.Tensor) -> torch.Tensor:
    values = (values.cpu() if values.is_mps else values).double()  # Apple's GPUs have no doubles.
    return values[values.isfinite()]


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
        if step == self._after and step != self._total and not (self._recording or self._done):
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
