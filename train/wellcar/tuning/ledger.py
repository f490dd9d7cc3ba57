"""What a sweep has tried, as `trial` events in the parent's journal. Ray's own state is pickled, so it is not used."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from wellcar.journal.reader import tail
from wellcar.journal.writer import Journal
from wellcar.storage.checkpoint_folder import save_segments
from wellcar.storage.store import Store

State = Literal["unfinished", "finished", "stopped early", "diverged", "failed"]


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    folder: str = ""
    """Relative to the sweep's output folder."""
    state: State = "unfinished"
    message: str = ""
    metric: str = ""
    mode: str = "min"
    curve: list[tuple[int, float]] = field(default_factory=list)
    """The objective after each epoch."""
    seconds: float = 0
    spared: bool = False
    """It runs to its end, whatever ASHA makes of it."""

    @property
    def value(self) -> float | None:
        values = [value for _, value in self.curve]
        return (min if self.mode == "min" else max)(values) if values else None

    def cost(self, epoch: float = float("inf")) -> float:
        """The best objective up to an epoch, signed so that lower is better."""
        sign = 1 if self.mode == "min" else -1
        return min((sign * value for at, value in self.curve if at <= epoch), default=float("inf"))

    @property
    def scored(self) -> bool:
        return self.state in ("finished", "stopped early") and bool(self.curve)

    def note(self, epoch: int, value: float) -> None:
        self.curve = sorted({**dict(self.curve), epoch: value}.items())


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The best first. Of equals, one that has a model."""
    return sorted(trials, key=lambda trial: (not trial.scored, trial.cost(), trial.state != "finished", trial.number))


def read_trials(journal: Path) -> dict[int, Trial]:
    names = {item.name for item in dataclasses.fields(Trial)}
    trials: dict[int, Trial] = {}
    for item, _ in tail(journal):
        if item["kind"] == "trial":
            trial = trials[item["number"]] = Trial(**{name: item[name] for name in names if name in item})
            trial.curve = [(epoch, value) for epoch, value in trial.curve]
    return trials


class Ledger:
    def __init__(self, journal: Journal, store: Store) -> None:
        self.journal, self._store = journal, store
        self.trials = read_trials(journal.path)

    def write(self, trial: Trial) -> None:
        self.trials[trial.number] = trial
        self.journal.append("trial", **vars(trial))
        save_segments(self.journal.path, self._store)

    def best(self) -> Trial | None:
        return next((trial for trial in ranked(self.trials.values()) if trial.scored), None)
