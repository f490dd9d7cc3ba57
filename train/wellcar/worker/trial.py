"""What a worker does for a sweep: a trial, which is an ordinary job that waits for a verdict after each epoch."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.engine.callbacks import Callback, Run
from wellcar.engine.session import Session
from wellcar.engine.task import Task
from wellcar.job.job import Job
from wellcar.settings.sweep import NO_OBJECTIVE, Sweep, check_space
from wellcar.supervisor.outcome import Outcome
from wellcar.worker.assembly import load_task_class
from wellcar.worker.prepared import prepared_task
from wellcar.worker.train import open_session, run_session


@dataclass
class _Report(Callback):
    """The supervisor deletes the file if the trial is to go on, and ends this process if it is not."""

    session: Session
    file: Path

    def on_epoch(self, run: Run, metrics: Mapping[str, float]) -> None:
        loop, best = self.session.loop, self.session.state.best
        if not best.monitor or best.monitor not in metrics:
            return
        point = {"epoch": run.epoch + bool(loop.state.batches.position), "last": loop.finished()}
        draft = self.file.with_suffix(".new")
        draft.write_text(
            json.dumps({**point, "metric": best.monitor, "mode": best.mode, "value": metrics[best.monitor]})
        )
        loop.state.checkpointer.wait()
        draft.rename(self.file)
        while self.file.exists():
            time.sleep(0.005)


def run_trial(heartbeat: Heartbeat, job: Job, params: Mapping[str, Any], workers: int | None, report: Path) -> Outcome:
    """`workers` is the default for the number of data-loading processes."""

    def load(job: Job) -> Task:
        task, state = prepared_task(job, params, lambda: heartbeat.beat(Phase.PREPARING_DATA))
        task.state = state
        if task.settings.workers is None and workers is not None:
            task.settings = task.settings.model_copy(update={"workers": workers})
        return task

    session = open_session(heartbeat, job, load=load, prepare=lambda task: task.state)
    if not session.state.best.monitor:
        raise UserError(NO_OBJECTIVE)
    session.state.callbacks = [*session.state.callbacks, _Report(session, report)]
    return run_session(session, job.folders.model)[0]


def check_sweep(heartbeat: Heartbeat, job: Job, sweep: Sweep) -> Outcome:
    """Only a worker may run the file of a user's task, which declares its settings."""
    check_space(sweep, load_task_class(job).Settings, job.values, job.optional)
    return Outcome()
