"""A sweep from start to end, in the process that the platform started."""

import contextlib
import dataclasses
import signal
import sys
from functools import partial

from wellcar.base import console
from wellcar.base.secrets import redact
from wellcar.job.job import Job
from wellcar.settings.arguments import parse_arguments
from wellcar.settings.sweep import Sweep, check_space
from wellcar.staging.request import LOCAL_RUNS, Request
from wellcar.staging.requirements import installed_requirements
from wellcar.storage.location import check_writable, local_folder
from wellcar.supervisor.lifecycle import Supervisor
from wellcar.supervisor.outcome import Outcome, stopped_by
from wellcar.supervisor.ranks import find_devices
from wellcar.supervisor.stop import Deadline, Interrupted
from wellcar.supervisor.supervise import Program
from wellcar.tasks.catalogue import BUILT_IN, settings_class
from wellcar.tracking.relay.receipt import read_receipt
from wellcar.tuning.cluster import load_ray, ray_cluster
from wellcar.tuning.comparison import write_comparison
from wellcar.tuning.ledger import Ledger
from wellcar.tuning.results import publish_best
from wellcar.tuning.schedule import Schedule
from wellcar.tuning.sweep import read_plan, sweep_job
from wellcar.tuning.trials import Trials


def tune(supervisor: Supervisor, request: Request) -> Outcome:
    deadline = supervisor.deadline
    with deadline.interruptible():
        request, sweep = read_plan(request, parse_arguments(supervisor.argv).values)
        supervisor.meet_hosts(request)
        load_ray(sweep.settings)
        gpus, shared = 0, None
        if sweep.settings.address:
            # A cluster's nodes read the prepared data from the disk that they share.
            shared = local_folder("output_dir", request.settings.output_dir) or request.platform.output
            check_writable("output_dir", shared := shared or LOCAL_RUNS.absolute())
        else:
            gpus = find_devices(request.settings, request.cluster).gpus
        job = sweep_job(supervisor.resolve(request, shared), request, sweep)
        python = supervisor.cleanup.enter_context(installed_requirements(job))
        if (refusal := _check_space(supervisor, job, sweep, python)).code:
            return refusal
        ledger = _open_ledger(supervisor, job, request, sweep)
        trials = Trials(job, request.platform)
        supervisor.cleanup.callback(_wait_for_trackers, job, trials, deadline)
        schedule = Schedule(job, sweep, ledger, trials, deadline)
    if ledger.trials:
        done = sum(trial.state not in ("unfinished", "failed") for trial in ledger.trials.values())
        console.say(f"Resumed the sweep: {done} of {sweep.settings.trials} trials had ended, and are not repeated.")
    if schedule.has_work():
        try:
            _run_trials(supervisor, job, sweep, schedule, gpus, python)
        except SystemExit:  # From the handler that Ray puts on SIGTERM as it starts.
            deadline.begin(signal.SIGTERM)
    stopped = deadline.signal and schedule.has_work()
    published = publish_best(job, ledger, final=not stopped and not schedule.hopeless)
    if stopped:
        return stopped_by(deadline.signal)
    return Outcome() if published and not schedule.hopeless else _why_none(schedule, ledger)


def _check_space(supervisor: Supervisor, job: Job, sweep: Sweep, python: str) -> Outcome:
    if job.settings.task in BUILT_IN:
        check_space(sweep, settings_class(job.settings.task), job.values, job.optional)
        return Outcome()
    program = Program(entry="wellcar.worker.trial:check_sweep", arguments=[job, sweep], signature="", python=python)
    return supervisor.supervise(job, program)


def _open_ledger(supervisor: Supervisor, job: Job, request: Request, sweep: Sweep) -> Ledger:
    record = supervisor.open_run(job, request, partial(write_comparison, space=sweep.space))
    assert record and record.store
    given = {name: value for name, value in job.identity.settings.items() if name != "sweep"}
    about = sweep.settings.model_dump(mode="json", exclude_none=True)
    record.journal.append("params", values=redact({**given, "sweep": about}))
    return Ledger(record.journal, record.store)


def _run_trials(supervisor: Supervisor, job: Job, sweep: Sweep, schedule: Schedule, gpus: int, python: str) -> None:
    from wellcar.tuning.ray_tune import run_trials

    settings, deadline = sweep.settings, supervisor.deadline
    deadline.ends_ray = True
    # A Ray of our own that is half started could not be shut down.
    with deadline.interruptible() if settings.address else contextlib.nullcontext():
        resources = supervisor.cleanup.enter_context(ray_cluster(settings, gpus, job.settings.device == "cpu"))
    deadline.listen()  # Ray has put a handler of its own on SIGTERM.
    each = f"{resources.cpus} CPU{'s' * (resources.cpus > 1)}"
    each += f" and {resources.gpus:g} GPU" if resources.gpus else ""
    console.say(f"Running {settings.trials} trials on Ray, {resources.slots} at a time, each with {each}.")
    try:
        with contextlib.suppress(Interrupted):
            run_trials(schedule, resources, None if python == sys.executable else python, job.scratch)
    finally:
        schedule.abandon()


def _wait_for_trackers(job: Job, trials: Trials, deadline: Deadline) -> None:
    with contextlib.suppress(Interrupted), deadline.interruptible(by_earlier=False):
        trials.wait(lambda: deadline.left("trackers"))
    # The lines before this one name the trials' runs too.
    if link := read_receipt(job.folders.output, "mlflow").details.get("link"):
        console.say(f"The sweep as a whole, in MLflow: {link}")


def _why_none(schedule: Schedule, ledger: Ledger) -> Outcome:
    if schedule.failures:
        lead = "No further trial finished." if ledger.best() else "No trial finished."
        return dataclasses.replace(schedule.failures[0], message=f"{lead} {schedule.failures[0].message}")
    message = next((trial.message for trial in ledger.trials.values() if trial.state == "diverged"), None)
    if message:
        return Outcome(1, f"Every trial diverged. {message}")
    return Outcome(1, "No trial has a finite value of the objective. Choose another metric.")
