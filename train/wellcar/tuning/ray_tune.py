"""Run a schedule on Ray Tune. Each actor supervises an ordinary worker, as `wellcar train` does."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from wellcar.base import secrets
from wellcar.base.errors import UserError
from wellcar.base.processes import switch_off_telemetry
from wellcar.job.job import Job
from wellcar.supervisor.hosts import Hosts
from wellcar.supervisor.outcome import Outcome, explain, stopped_by
from wellcar.supervisor.ranks import find_devices
from wellcar.supervisor.stop import Deadline, Interrupted
from wellcar.supervisor.supervise import supervise, task_program
from wellcar.tuning.cluster import Resources
from wellcar.tuning.schedule import STOP_FILE, Schedule
from wellcar.tuning.trials import Trial


def run_trials(schedule: Schedule, resources: Resources, python: str | None, scratch: Path) -> None:
    trials: dict[str, Trial] = {}
    specs: dict[str, Any] = {}
    errors: list[Exception] = []

    @contextlib.contextmanager
    def ours() -> Iterator[None]:
        """Tune would blame the trial for an error here, such as a full disk, and go on without a word."""
        try:
            yield
        except Exception as error:
            errors.append(error)

    class Next(Searcher):  # type: ignore[misc]
        def suggest(self, trial_id: str) -> Any:
            if schedule.running < resources.slots and (started := schedule.start_next()):
                trials[trial_id], job = started
                spec = TrialSpec(
                    job=job,
                    params=trials[trial_id].params,
                    resources=resources,
                    python=python,
                    directory=Path.cwd(),
                    stop_timeout=schedule.deadline.timeout,
                )
                specs[trial_id] = ray.put(spec)
                return {"spec": specs[trial_id]}
            return None if schedule.running else self.FINISHED

        def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
            """`Endings` hears of it too, and is told more."""

    class Verdicts(FIFOScheduler):  # type: ignore[misc]
        def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> Any:
            goes_on = "value" not in result or schedule.goes_on(trials[trial.trial_id], result)
            return self.CONTINUE if goes_on else self.STOP

    class Endings(tune.Callback):  # type: ignore[misc]
        def on_trial_complete(self, trial: Any, **info: Any) -> None:
            with ours():
                schedule.ended(trials.pop(trial.trial_id), trial.last_result)

        def on_trial_error(self, trial: Any, **info: Any) -> None:
            with ours():
                if trial.trial_id in trials:
                    schedule.died(trials.pop(trial.trial_id), *_cause(trial.error_file))

        def on_step_end(self, **info: Any) -> None:
            if errors:
                raise errors[0]
            schedule.heed_signals()

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # Not Tuner, which pickles the searcher for a resume of its own.
    tune.run(
        wellcar_trial,
        name="sweep",
        search_alg=Next(),
        scheduler=Verdicts(),
        callbacks=[Endings()],
        num_samples=-1,
        resources_per_trial={"cpu": resources.cpus, "gpu": resources.gpus},
        storage_path=str(scratch / "tune"),
        trial_dirname_creator=lambda trial: str(trial.trial_id),
        reuse_actors=True,
        raise_on_failed_trial=False,
        verbose=0,
    )


def _cause(error_file: str | None) -> tuple[str, str]:
    """A message and its details. Whatever befalls the trial's worker comes as a result, and not this way."""
    details = re.sub(r"\x1b\[[\d;]*m", "", Path(error_file).read_text(errors="replace") if error_file else "").strip()
    last = details.rpartition("\n")[2][:400]
    return f"Ray could not run the trial, or lost its machine. Every node needs the same wellcar. {last}", details


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    job: Job
    params: dict[str, Any]
    resources: Resources
    python: str | None
    """That of the project's requirements, if it has any."""
    directory: Path
    """The driver's working folder, which relative paths in settings start from."""
    stop_timeout: float


def wellcar_trial(config: dict[str, Any]) -> dict[str, Any]:
    """Tune writes each config to disk, and settings may hold secrets. So the config has only a reference.

    The outcome is a result, not an exception: after one of those Ray would discard the actor.
    """
    spec: TrialSpec = ray.get(config["spec"])
    os.environ.update(spec.resources.environ)
    switch_off_telemetry()
    secrets.remember_environment(os.environ)
    secrets.remember(spec.job.values)
    with tempfile.TemporaryDirectory(prefix="wellcar-", ignore_cleanup_errors=True) as private:
        try:
            outcome = _supervise(spec, Path(private))
        except Interrupted:
            outcome = stopped_by(signal.SIGTERM)
        except Exception as error:
            outcome = explain(error, [spec.job.folders.output])
    return {"outcome": dataclasses.asdict(outcome), "diverged": outcome.diverged}


def _supervise(spec: TrialSpec, private: Path) -> Outcome:
    job, resources, deadline, report = spec.job, spec.resources, Deadline(spec.stop_timeout), private / "report.json"
    if not job.scratch.is_dir() or not job.folders.output.is_dir():
        raise UserError(
            f"A node of the cluster cannot see {job.folders.output}. Put output_dir on a disk that all share."
        )
    if not resources.gpus:
        job = dataclasses.replace(job, settings=job.settings.model_copy(update={"device": "cpu"}))

    def each_poll() -> None:
        if STOP_FILE in os.listdir(job.scratch):
            deadline.begin(signal.SIGTERM)
        if report.exists():
            tune.report(json.loads(report.read_bytes()))  # If ASHA stops the trial, this raises SystemExit.
            report.unlink()

    devices = dataclasses.replace(find_devices(job.settings, job.cluster), processes=1)
    devices.variables["OMP_NUM_THREADS"] = str(resources.cpus)
    workers = min(8, resources.cpus - 1) if resources.gpus else None
    program = task_program(
        "wellcar.worker.trial:run_trial",
        job,
        spec.params,
        workers,
        report,
        devices=devices,
        python=spec.python or sys.executable,
    )
    # Trials run side by side, and a platform would take their metric lines for the sweep's.
    with (job.folders.output / "log.txt").open("ab") as log:
        popen = {"stdout": log, "stderr": subprocess.STDOUT, "cwd": spec.directory if spec.directory.is_dir() else None}
        hosts = Hosts(job.cluster, job.settings)
        return supervise(dataclasses.replace(program, popen=popen), hosts, deadline, private, each_poll)
