"""A sweep's trials. Each is a job of its own, and the ledger notes them as `trial` events in the sweep's journal.

Ray's own state is pickled, so it is not used.
"""

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.job.job import Folders, Job
from wellcar.journal.events import FILE_NAME
from wellcar.journal.facts import Facts
from wellcar.journal.reader import history, tail
from wellcar.journal.writer import Journal
from wellcar.platforms.platform import Platform
from wellcar.settings.values import merge
from wellcar.storage.checkpoint_folder import job_store
from wellcar.storage.history import History
from wellcar.storage.store import Store
from wellcar.supervisor.outcome import Outcome
from wellcar.supervisor.record import Record
from wellcar.tracking.relay.receipt import read_receipt
from wellcar.tracking.sync import RUN_VARIABLES, sync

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
    """The objective after each epoch, or after each evaluation if that is the `unit`."""
    unit: str = "epoch"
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
        self.journal, self._history = journal, History(journal.path, store)
        self.trials = read_trials(journal.path)

    def write(self, trial: Trial) -> None:
        self.trials[trial.number] = trial
        self.journal.append("trial", **vars(trial))
        self._history.try_to_save(patience=2)

    def best(self) -> Trial | None:
        return next((trial for trial in ranked(self.trials.values()) if trial.scored), None)


class Trials:
    def __init__(self, parent: Job, platform: Platform) -> None:
        self._parent, self._platform = parent, platform
        self._tracking = _under(parent, patience=parent.settings.tracking_timeout)
        self._records: dict[int, Record] = {}
        self._deliveries: dict[int, threading.Thread] = {}

    def open(self, trial: Trial, new: bool) -> Job:
        """Start the trial's run, or go on with it. `trial` gains what its journal knows."""
        if delivery := self._deliveries.pop(trial.number, None):
            delivery.join()
        if self._tracking["parent_run"] == self._parent.name:
            self._tracking = _under(self._parent, patience=0)  # The tracker may have come up since.
        parent, job = self._parent, self._job(trial)
        trial.folder = job.folders.output.relative_to(parent.folders.output).as_posix()
        store = job_store(job.folders.checkpoints, job.identity)
        record = self._records[trial.number] = Record(
            job.folders.output, store, job.settings.model_copy(update={"fresh": new})
        )
        platform = Platform(self._platform.name, tags={"sweep": parent.name, "sweep.trial": str(trial.number)})
        record.open(job.name, job.identity, platform, parent.folders.runs or parent.folders.output)
        # Even a trial that fails before its first step shows what it tried.
        record.journal.append("params", values=trial.params)
        for item in history(record.journal.path):
            if item["kind"] == "begin":
                trial.metric, trial.mode = item["monitor"], item["mode"]
                trial.unit = item.get("unit", "epoch")
            elif item.get("scope") in ("epoch", "evaluation") and trial.metric in item["values"]:
                trial.note(item["epoch" if item["scope"] == "epoch" else "number"], item["values"][trial.metric])
        return job

    def close(self, trial: Trial, outcome: Outcome, seconds: float | None) -> None:
        """Its trackers are served on the side, while the next trial trains."""
        record = self._records.pop(trial.number)
        record.journal.append("tags", values={"sweep.state": trial.state})
        record.close(outcome, seconds)

        def deliver() -> None:
            record.deliver(seconds)
            record.release()

        self._on_the_side(trial, deliver)

    def catch_up(self, trial: Trial) -> None:
        """Deliver the rest of a trial that had ended when the sweep was killed."""
        output = self._parent.folders.output / trial.folder
        if not (output / FILE_NAME).exists() or not (starts := Facts().read(output / FILE_NAME).starts):
            return

        def deliver() -> None:
            try:
                sync(output, {}, self._parent.settings.tracking_timeout)
            except UserError as error:
                console.warn(str(error))

        if any(read_receipt(output, name).complete_at is None for name in starts[-1]["tracking"]["trackers"]):
            self._on_the_side(trial, deliver)

    def wait(self, left: Callable[[], float | None]) -> None:
        """For the trackers, unless `left` says that a stop has used up its time."""
        while any(thread.is_alive() for thread in self._deliveries.values()) and left() != 0:
            time.sleep(0.05)

    def _on_the_side(self, trial: Trial, deliver: Callable[[], None]) -> None:
        thread = self._deliveries[trial.number] = threading.Thread(target=deliver, daemon=True)
        thread.start()

    def _job(self, trial: Trial) -> Job:
        parent = self._parent
        recipe = {**parent.identity.settings, **trial.params, "sweep.trial": trial.number}
        identity = dataclasses.replace(parent.identity, settings=recipe)
        name = f"trial-{trial.number:03}"
        output = parent.folders.output / "trials" / f"{name}-{identity.fingerprint[:8]}"
        tracking = {**self._tracking, "run_name": name}
        return dataclasses.replace(
            parent,
            name=name,
            values=merge(parent.values, trial.params, tracking, dict.fromkeys(("output_dir", "model_dir"))),
            settings=parent.settings.model_copy(update=tracking),
            identity=identity,
            attended=False,
            folders=Folders(output, output / "model", parent.folders.checkpoints),
        )


def _under(parent: Job, patience: float) -> dict[str, Any]:
    """The tracking settings that put a run under the parent's, and keep it out of the parent's own."""
    settings, output = parent.settings, parent.folders.output
    planned: Mapping[str, Any] = Facts().read(output / FILE_NAME).starts[-1]["tracking"]["trackers"]
    for name in RUN_VARIABLES:
        os.environ.pop(name, None)
    # On AzureML only MLflow can make a run of a trial's own.
    home = "azureml" if "uri" in planned.get("azureml", {}) else "mlflow" if "mlflow" in planned else None
    trackers = settings.trackers and [
        "mlflow" if name == home else name for name in settings.trackers if name != "azureml" or name == home
    ]
    board = planned.get("tensorboard", {}).get("folder")
    return {
        **dict.fromkeys(("mlflow_run_id", "wandb_id", "register_model")),
        "trackers": trackers,
        "parent_run": (home and _run_id(parent, home, patience)) or parent.name,
        "wandb_group": settings.wandb_group or (parent.name if "wandb" in planned else None),
        # One TensorBoard then shows all the trials.
        "tensorboard_dir": board and str(output / board),
    }


def _run_id(parent: Job, tracker: str, patience: float) -> str | None:
    """If the tracker does not answer, the trials look for the parent by its name, once it does."""
    until = time.monotonic() + patience
    run = Facts().read(parent.folders.output / FILE_NAME).starts[0]["run"]
    while True:
        receipt = read_receipt(parent.folders.output, tracker)
        if receipt.run == run and (receipt.details or receipt.error):
            return receipt.details.get("run_id")
        if time.monotonic() > until:
            return None
        time.sleep(0.05)
