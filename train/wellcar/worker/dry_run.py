"""What a worker does in `wellcar check`: a few steps of the real loop, a little scoring, and an export to scratch."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from wellcar.base import machine
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.base.secrets import redact
from wellcar.engine.best import check_monitor
from wellcar.engine.callbacks import Callback, Run
from wellcar.engine.device import describe_device
from wellcar.engine.loop import Length
from wellcar.engine.reporter import count_parameters
from wellcar.engine.session import RunIO, Session
from wellcar.job.job import Job
from wellcar.model.write import write_model
from wellcar.report.numbers import duration
from wellcar.settings.schema import affects_result
from wellcar.settings.sweep import Sweep, check_space
from wellcar.supervisor.outcome import Outcome
from wellcar.worker.assembly import assemble, new_model
from wellcar.worker.train import start_rank

_FEWEST_STEPS, _MOST_STEPS = 3, 30
_SECONDS = 10
_SCORED_BATCHES = 5
FILE_NAME = "findings.json"
_MOST_CLASSES = 8


class _Pause(Exception):
    """Leaves the loop before an epoch can end, since that would print metric lines."""


class _Stopwatch(Callback):
    def __init__(self, session: Session) -> None:
        self.seconds: list[float] = []
        self.enough = False
        self._state, self._last = session.state, time.monotonic()

    def on_step(self, run: Run) -> None:
        self._state.meter.settle()  # This waits for the device, and raises if the loss is not finite.
        now = time.monotonic()
        self.seconds.append(now - self._last)
        self._last = now
        slow = len(self.seconds) >= _FEWEST_STEPS and sum(self.seconds[1:]) > _SECONDS
        (self.enough,) = self._state.world.any(slow or len(self.seconds) == _MOST_STEPS)
        if self.enough or self._state.batches.position == self._state.batches.steps:
            raise _Pause


def rehearse(heartbeat: Heartbeat, job: Job, sweep: Sweep | None) -> Outcome:
    task, world = start_rank(heartbeat, job)
    if sweep:
        check_space(sweep, type(task.settings), job.values, job.optional)
    given, began = set(task.settings.model_fields_set), time.monotonic()
    session = assemble(task, world, RunIO(heartbeat=heartbeat, supervised=True, attended=False), None)
    state, length, start_seconds = session.state, session.loop.length, time.monotonic() - began
    steps = _time_steps(session)
    sets: dict[str, Any] = {"train": state.batches, "validation": session.loop.validation}
    scores, scoring_seconds = _time_scoring(session)
    if state.best.monitor:
        check_monitor(state.best.monitor, world.broadcast([*state.meter.epoch_metrics(), *scores]))
    on_gpu = world.device.type == "cuda"
    gpu = (torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]) if on_gpu else None
    heartbeat.beat(Phase.SAVING)
    model_bytes = _try_export(session, job)
    peaks = world.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    if world.is_main:
        settings = task.settings.model_dump(mode="json", exclude_unset=True)
        findings = Findings(
            samples={name: batches.samples for name, batches in sets.items() if batches},
            target=task.state.get("target") if isinstance(task.state, dict) else None,
            classes=_classes(task.state),
            inferred=redact(
                {n: value for n, value in settings.items() if n not in given and (affects_result(n) or n == "epochs")}
            ),
            model=type(state.model).__name__,
            parameters=count_parameters(state.model),
            trained=count_parameters(state.model, trained_only=True),
            model_bytes=model_bytes,
            device=f"{describe_device(world.device)}, {state.stepper.precision}",
            processes=world.size,
            monitor=state.best.monitor,
            batch_size=task.settings.batch_size,
            micro_batch_size=sets["train"].state_dict()["micro_batch_size"],
            steps_per_epoch=state.batches.steps or 0,
            total_steps=length.total_steps or 0,
            total_epochs=length.total_epochs or 0,
            steps_tried=len(steps),
            start_seconds=start_seconds + steps[0],
            # The first step pays for compiling and for the allocator's growth.
            step_seconds=statistics.mean(steps[1:]),
            scoring_seconds=scoring_seconds,
            memory=(sum(peaks), machine.memory_limit()),
            gpu_memory=gpu,
        )
        (job.scratch / FILE_NAME).write_text(json.dumps(vars(findings)))
    world.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()
    return Outcome()


def _time_steps(session: Session) -> list[float]:
    state, loop, stopwatch = session.state, session.loop, _Stopwatch(session)
    # A task's own callbacks are left out: they may write files.
    state.callbacks, loop.length = [stopwatch], Length(None, None, state.batches.steps)
    while not stopwatch.enough:
        try:
            loop.run()
        except _Pause:
            state.batches.next_epoch()
    return stopwatch.seconds


def _time_scoring(session: Session) -> tuple[dict[str, float], float]:
    """The scores of the last few batches, and the time that all of them would take."""
    batches = session.loop.validation
    if not batches or not batches.steps:
        return {}, 0
    scored = min(batches.steps, _SCORED_BATCHES)
    # The first pass pays for imports and compiling.
    for _ in range(2):
        batches.position, began = batches.steps - scored, time.monotonic()
        scores = session.loop.evaluate(batches, "val").values
    return dict(scores), (time.monotonic() - began) * batches.steps / scored


def _try_export(session: Session, job: Job) -> int:
    """A fault in `export` would otherwise show only after all the training has been paid for."""
    state, task, folder = session.state, session.state.parallel.task, job.scratch / "rehearsed-model"
    weights = state.weights()
    if not state.world.is_main:
        return 0
    model = state.model
    if state.parallel.sharded:
        model = new_model(task)
        model.load_state_dict(weights)
    write_model(folder, task, model.eval(), weights, {}, complete=False)
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _classes(state: Any) -> list[str] | None:
    classes = state.get("classes") if isinstance(state, dict) else None
    return list(map(str, classes)) if isinstance(classes, list) else None


@dataclass(frozen=True)
class Findings:
    samples: dict[str, int]
    target: str | None
    classes: list[str] | None
    inferred: dict[str, Any]
    """The settings that the task chose."""
    model: str
    parameters: int
    trained: int
    model_bytes: int
    device: str
    processes: int
    monitor: str | None
    batch_size: int
    micro_batch_size: int | None
    steps_per_epoch: int
    total_steps: int
    total_epochs: int
    steps_tried: int
    start_seconds: float
    step_seconds: float
    scoring_seconds: float
    memory: tuple[int, int]
    """The peak, and the limit, in bytes."""
    gpu_memory: tuple[int, int] | None

    def rows(self) -> Iterator[tuple[str, str]]:
        yield "Samples", ", ".join(f"{count:,} {name}" for name, count in self.samples.items())
        if self.target is not None:
            yield "Target", str(self.target)
        if self.classes:
            more = ", ..." if len(self.classes) > _MOST_CLASSES else ""
            yield "Classes", f"{len(self.classes):,}: {', '.join(self.classes[:_MOST_CLASSES])}{more}"
        if self.inferred:
            yield "Inferred", ", ".join(f"{name} {value}" for name, value in self.inferred.items())
        trained = f" ({self.trained:,} trained)" if self.trained != self.parameters else ""
        yield "Model", f"{self.model}, {self.parameters:,} parameters{trained}, {_size(self.model_bytes)} when saved"
        yield "Best epoch", f"by {self.monitor}" if self.monitor else "the last: there is no validation data"
        yield "Device", self.device + (f", in {self.processes} processes" if self.processes > 1 else "")
        pieces = f", taken in pieces of {self.micro_batch_size:,}" if self.micro_batch_size else ""
        yield "Batches", f"{self.steps_per_epoch:,} of size {self.batch_size:,} in an epoch{pieces}"
        yield "Memory", "{} at the peak, of {}".format(*map(_size, self.memory))
        if self.gpu_memory:
            yield "GPU memory", "{} at the peak, of {}".format(*map(_size, self.gpu_memory))
        epoch = self.step_seconds * self.steps_per_epoch + self.scoring_seconds
        whole = self.start_seconds + self.step_seconds * self.total_steps + self.scoring_seconds * self.total_epochs
        yield "An epoch", f"about {duration(epoch)}, from {self.steps_tried} steps on this machine"
        yield "The job", f"about {duration(whole)} for {self.total_steps:,} steps, unless it stops early"


def _size(count: int) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB")
    return f"{count / unit:.1f} {name}"
