"""`wellcar tune`: the driver of a sweep. It supervises the trials as `wellcar train` does its workers."""

import contextlib
import dataclasses
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from wellcar.base import console
from wellcar.base.secrets import redact
from wellcar.job.job import Job
from wellcar.settings.arguments import parse_arguments, with_job_file
from wellcar.settings.sweep import Sweep
from wellcar.staging.folders import check_writable, local_folder, point_latest
from wellcar.staging.request import LOCAL_RUNS, Request, failure_file, read_request
from wellcar.storage.store import open_store
from wellcar.supervisor.lifecycle import Supervision
from wellcar.supervisor.outcome import Outcome, report_failure, stopped_by
from wellcar.supervisor.ranks import check_gpus
from wellcar.supervisor.record import Record, say_what_differs
from wellcar.supervisor.stop import Interrupted
from wellcar.tracking.relay.receipt import read_receipt
from wellcar.tuning.cluster import load_ray, ray_cluster
from wellcar.tuning.comparison import write_comparison
from wellcar.tuning.ledger import Ledger
from wellcar.tuning.results import publish_best
from wellcar.tuning.schedule import SHARE_FOR_TRACKERS, Schedule
from wellcar.tuning.sweep import check_sweep, project_path, read_plan, stage_sweep, usage
from wellcar.tuning.trials import Trials


def main(argv: Sequence[str]) -> int:
    if {"--help", "-h"} & set(argv):
        print(usage())
        return 0
    return _Driver(with_job_file(argv)).run()


class _Driver(Supervision):
    request: Request
    sweep: Sweep
    job: Job

    def __init__(self, argv: Sequence[str]) -> None:
        super().__init__(argv)
        self.children: Trials | None = None

    def supervise(self) -> Outcome:
        try:
            return self._tune()
        except SystemExit:  # From the handler that Ray puts on SIGTERM as it starts.
            return stopped_by(signal.SIGTERM)

    def _tune(self) -> Outcome:
        request = read_request(self.argv, os.environ)
        self.failure = failure_file(self.argv, os.environ, request.settings.output_dir)
        request, sweep = self.request, self.sweep = read_plan(request, parse_arguments(self.argv).values)
        load_ray(sweep.settings)
        gpus, driver = (0, {}) if sweep.settings.address else check_gpus(request.settings)
        os.environ.update(driver)
        job = self.job = stage_sweep(request, sweep, self._scratch())
        self.import_path = self.cleanup.enter_context(project_path(job))
        check_sweep(job, sweep)
        ledger = self._open(job)
        self.children = Trials(job, request.platform)
        schedule = Schedule(job, sweep, ledger, self.children, self.signals, request.stop_timeout)
        if ledger.trials:
            done = sum(trial.state not in ("unfinished", "failed") for trial in ledger.trials.values())
            console.say(f"Resumed the sweep: {done} of {sweep.settings.trials} trials had ended, and are not repeated.")
        if schedule.has_work():
            self._run_trials(schedule, gpus)
        stopped = self.signals.number and schedule.has_work()
        published = publish_best(job, ledger, final=not stopped and not schedule.hopeless)
        if stopped:
            return stopped_by(self.signals.number)
        return Outcome() if published and not schedule.hopeless else _why_none(schedule, ledger)

    def _scratch(self) -> Path:
        """A cluster's nodes read the prepared data from the disk that they share."""
        shared = None
        if self.sweep.settings.address:
            output = local_folder("output_dir", self.request.settings.output_dir) or self.request.platform.output
            check_writable("output_dir", shared := output or LOCAL_RUNS.absolute())
        folder = tempfile.TemporaryDirectory("", ".wellcar-" if shared else "wellcar-", shared, True)
        return Path(self.cleanup.enter_context(folder))

    def _open(self, job: Job) -> Ledger:
        folders, stale, root = job.folders, self.failure, open_store(job.folders.checkpoints)
        self.failure = failure_file(self.argv, os.environ, folders.output)
        check_writable("output_dir", folders.output)
        store = root.child(job.identity.fingerprint)
        record = Record(folders.output, store, job.settings)
        self.cleanup.callback(record.release)
        check_writable("model_dir", folders.model)
        say_what_differs(job.identity, [root])
        record.open(job.name, job.identity, self.request.platform, folders.runs or folders.output)
        self.record = record
        self.take_latest(folders, self.request)
        self.forget_failures(stale)
        given = {name: value for name, value in job.identity.settings.items() if name != "sweep"}
        about = self.sweep.settings.model_dump(mode="json", exclude_none=True)
        record.journal.append("params", values=redact({**given, "sweep": about}))
        return Ledger(record.journal, store)

    def _run_trials(self, schedule: Schedule, gpus: int) -> None:
        from wellcar.tuning.ray_tune import run_trials

        settings = self.sweep.settings
        self.signals.interrupts = bool(settings.address)  # A Ray that is half started could not be shut down.
        room = self.cleanup.enter_context(ray_cluster(settings, gpus, self.job.settings.device == "cpu"))
        self.signals.interrupts = False
        self.signals.listen()  # Ray has put a handler of its own on SIGTERM.
        share = f"{room.cpus} CPU{'s' * (room.cpus > 1)}" + (f" and {room.gpus:g} GPU" if room.gpus else "")
        console.say(f"Running {settings.trials} trials on Ray, {room.slots} at a time, each with {share}.")
        try:
            with contextlib.suppress(Interrupted):
                run_trials(schedule, room, self.import_path, self.job.scratch)
        finally:
            schedule.abandon()

    def end(self, outcome: Outcome) -> None:
        if outcome.status == "failed":
            report_failure(outcome, self.failure)
        elif outcome.stopped:
            console.say(f"{outcome.message} Run the same command again to go on.")
        if not self.record:
            return
        folders, timeout = self.job.folders, self.request.stop_timeout * SHARE_FOR_TRACKERS
        self.record.close(outcome)
        write_comparison(folders.output, self.sweep.space)
        if outcome.status == "finished":
            if folders.runs:
                point_latest(folders.runs, folders.output)
            console.say(f"Model: {folders.model}")
        console.say(f"Report: {folders.output / 'report.html'}")
        # A signal now cuts short the wait for the trackers, and changes nothing else.
        with contextlib.suppress(Interrupted):
            self.signals.interrupts = True
            self.record.deliver(self.signals.left(timeout))
            if self.children:
                self.children.wait(lambda: self.signals.left(timeout))
        self.signals.interrupts = False
        # The lines above name the trials' runs too.
        if link := read_receipt(folders.output, "mlflow").details.get("link"):
            console.say(f"The sweep as a whole, in MLflow: {link}")


def _why_none(schedule: Schedule, ledger: Ledger) -> Outcome:
    if schedule.failures:
        lead = "No further trial finished." if ledger.best() else "No trial finished."
        return dataclasses.replace(schedule.failures[0], message=f"{lead} {schedule.failures[0].message}")
    message = next((trial.message for trial in ledger.trials.values() if trial.state == "diverged"), None)
    if message:
        return Outcome(1, f"Every trial diverged. {message}")
    return Outcome(1, "No trial has a finite value of the objective. Choose another metric.")
