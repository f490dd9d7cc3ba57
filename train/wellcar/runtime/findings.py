"""What `wellcar check` found, and how it is put to a person."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wellcar.report.numbers import duration

FILE_NAME = "findings.json"
_MOST_CLASSES = 8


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
    piece_size: int | None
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
        pieces = f", taken in pieces of {self.piece_size:,}" if self.piece_size else ""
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
