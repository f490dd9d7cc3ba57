"""What a Ray actor does for one trial. It is a worker, as in `wellcar train`; the sweep's driver is its supervisor."""

import contextlib
import dataclasses
import faulthandler
import gc
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from ray import tune

from wellcar.base import secrets
from wellcar.base.errors import UserError
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.engine.callbacks import Callback, Run
from wellcar.engine.checkpoint.format import Checkpoints
from wellcar.engine.device import choose_device
from wellcar.engine.distributed.world import World
from wellcar.engine.meter import Diverged
from wellcar.engine.session import Result, RunIO, Session
from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.journal.writer import Journal
from wellcar.settings.sweep import NO_OBJECTIVE
from wellcar.storage.store import open_store
from wellcar.supervisor.outcome import Outcome, explain, stopped_by
from wellcar.tracking.user_log import attach
from wellcar.tuning.actor import LOG, STALL_FILE, STOP_FILE, TrialSpec
from wellcar.worker.assembly import assemble
from wellcar.worker.prepared import prepared_task
from wellcar.worker.train import write_outputs, write_summary

_POLL_SECONDS = 0.2
# Ray's own threads use a little of a processor, however stuck the trial is.
_BUSY_SHARE = 0.1


class _Report(Callback):
    def __init__(self, session: Session) -> None:
        self._session = session

    def on_epoch(self, run: Run, metrics: Mapping[str, float]) -> None:
        loop, best = self._session.loop, self._session.state.best
        if best.monitor and best.monitor in metrics:
            # If ASHA stops the trial, this raises SystemExit.
            point = {"metric": best.monitor, "mode": best.mode, "value": metrics[best.monitor]}
            tune.report({"epoch": run.epoch + bool(loop.state.batches.position), "last": loop.finished(), **point})


def run_trial(order: TrialSpec) -> dict[str, Any]:
    """The outcome is a result, not an exception: after one of those Ray would discard the actor, and torch with it."""
    job = order.job
    if not job.scratch.is_dir() or not job.folders.output.is_dir():
        problem = f"A node of the cluster cannot see {job.folders.output}. Put output_dir on a disk that all share."
        return {"outcome": dataclasses.asdict(Outcome(2, problem)), "diverged": False}
    secrets.remember_environment(os.environ)
    secrets.remember(job.values)
    diverged = False
    with _logged(job.folders.output / LOG), contextlib.chdir(order.directory if order.directory.is_dir() else "."):
        try:
            outcome = _train(order)
        except Exception as error:
            outcome, diverged = explain(error, [job.scratch, job.folders.output]), isinstance(error, Diverged)
        finally:
            attach(None)
    return {"outcome": dataclasses.asdict(outcome), "diverged": diverged}


def _train(order: TrialSpec) -> Outcome:
    job, heartbeat, sessions = order.job, Heartbeat(), list[Session]()
    gc.collect()  # The actor's last trial, and with it the GPU's memory.
    torch.cuda.empty_cache()
    torch.set_num_threads(order.room.cpus)
    journal = Journal(job.folders.output / FILE_NAME)
    attach(journal, lambda: heartbeat.step)
    heartbeat.beat(Phase.PREPARING_DATA)
    task, state = prepared_task(job, order.params)
    if task.settings.workers is None and order.room.gpus:
        task.settings = task.settings.model_copy(update={"workers": min(8, order.room.cpus - 1)})
    store = open_store(job.folders.checkpoints).child(job.identity.fingerprint)
    checkpoints = Checkpoints(store, task.settings.keep_checkpoints)
    around = RunIO(journal, checkpoints, heartbeat, attended=False)
    world = World(choose_device(job.settings.device if order.room.gpus else "cpu"))
    with _watched(job, heartbeat, sessions):
        session = assemble(task, world, around, checkpoints.newest(), lambda _: state)
        if not session.state.best.monitor:
            raise UserError(NO_OBJECTIVE)
        sessions.append(session)
        session.state.callbacks = [*session.state.callbacks, _Report(session)]
        write_summary(journal, session.state.model)

        def export(result: Result) -> None:
            write_outputs(result, task, session.state.model.eval(), job.folders.model, journal)

        return Outcome() if session.run(export).complete else stopped_by(signal.SIGTERM)


@contextlib.contextmanager
def _logged(path: Path) -> Iterator[None]:
    """Trials run side by side, and a platform would take their metric lines for the sweep's."""
    with (
        path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        yield


@contextlib.contextmanager
def _watched(job: Job, heartbeat: Heartbeat, sessions: list[Session]) -> Iterator[None]:
    """No signal reaches an actor on another host, so the driver asks for a stop with a file."""
    over, limit = threading.Event(), job.settings.stall_timeout

    def watch() -> None:
        idle, beats, used = 0.0, 0, time.process_time()
        while not over.wait(_POLL_SECONDS):
            if sessions and STOP_FILE in os.listdir(job.scratch):
                sessions[0].loop.stop.signal = signal.SIGTERM
            (now, _, phase), spent = heartbeat.read(), time.process_time() - used
            busy = now != beats or (not phase.beats and spent > _BUSY_SHARE * _POLL_SECONDS)
            idle, beats, used = 0 if busy else idle + _POLL_SECONDS, now, used + spent
            if 0 < limit < idle:
                with (job.folders.output / STALL_FILE).open("w") as file:
                    faulthandler.dump_traceback(file)
                os._exit(1)

    threading.Thread(target=watch, name="wellcar-watch", daemon=True).start()
    try:
        yield
    finally:
        over.set()
