"""Tell people, metric scrapers and the journal what the loop has done. Only rank 0's reporter does anything."""

from collections.abc import Mapping
from typing import Any

from wellcar.engine.progress import Progress
from wellcar.engine.scoring import finite
from wellcar.job import console
from wellcar.job.metric_lines import print_metrics
from wellcar.journal.events import Event
from wellcar.journal.writer import Journal

# A user's code that logs one of these keeps the name to itself.
_GIVE_WAY = {"grad_norm", "loss_scale", "tokens_per_sec", "peak_gpu_memory_mb"}


def without_baselines(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if "_baseline_" not in name}


def describe_scores(metrics: Mapping[str, float]) -> str:
    """Validation and test scores, each beside what a constant guess would get."""
    parts = []
    for name, value in without_baselines(metrics).items():
        if name.startswith(("val_", "test_")):
            guess = metrics.get(name.replace("_", "_baseline_", 1))
            parts.append(f"{name} {value:.4g}" + ("" if guess is None else f" (baseline {guess:.4g})"))
    return ", ".join(parts)


class Reporter:
    def __init__(self, journal: Journal | None, progress: Progress, leads: bool) -> None:
        self._journal, self.progress, self._leads = journal, progress, leads
        self._warned: set[str] = set()

    def note(self, kind: str, **fields: Any) -> None:
        if self._journal:
            self._journal.append(kind, **fields)

    def points(self, points: list[Event]) -> None:
        if self._journal and points:
            self._journal.extend({**point, "values": self._unclaimed(point["values"])} for point in points)

    def steps(self, points: list[Event], epoch: int, step: int, loss: float, token_rate: float | None) -> None:
        self.points(points)
        if self._leads:
            self.progress.show(epoch, step, loss, token_rate)

    def epoch(self, epoch: int, step: int, metrics: Mapping[str, float], seconds: Mapping[str, float]) -> None:
        self.progress.hide()
        values = self._publish(metrics)
        self.note("metrics", step=step, scope="epoch", epoch=epoch, values=values, seconds=seconds)
        scores = describe_scores(values)
        console.say(
            f"{self.progress.label(epoch)}: mean loss {metrics['loss']:.4g}, total loss {metrics['total_loss']:.6g}, "
            f"{metrics['secs_time_per_epoch']:.2f} s{scores and f'; {scores}'}"
        )

    def final(self, step: int, best: Mapping[str, float], test: Mapping[str, float]) -> None:
        baselines = {name: value for name, value in finite({**best, **test}).items() if "_baseline_" in name}
        if values := {**self._publish(test), **baselines}:
            self.note("metrics", step=step, scope="final", values=values)

    def _unclaimed(self, values: Mapping[str, float]) -> dict[str, float]:
        claimed = self._journal.users_metrics & _GIVE_WAY if self._journal else ()
        return {name: value for name, value in values.items() if name not in claimed}

    def _publish(self, metrics: Mapping[str, float]) -> dict[str, float]:
        shown = self._unclaimed(without_baselines(metrics))
        values = finite(shown)
        for name in shown.keys() - values.keys() - self._warned:
            self._warned.add(name)
            console.warn(f"{name} is not a finite number for this data, so it is left out.")
        if self._leads:
            print_metrics(values)
        return values
