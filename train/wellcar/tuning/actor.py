"""What a Ray actor does for one trial: it supervises an ordinary worker, as `wellcar train` does."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wellcar.base import secrets
from wellcar.base.errors import UserError
from wellcar.base.processes import switch_off_telemetry
from wellcar.job.job import Job
from wellcar.supervisor.hosts import Hosts
from wellcar.supervisor.outcome import Outcome, explain, stopped_by
from wellcar.supervisor.ranks import find_devices
from wellcar.supervisor.stop import Deadline, Interrupted
from wellcar.supervisor.supervise import supervise, task_program

# No signal reaches an actor on another host, so the driver asks for a stop with this file in the scratch folder.
STOP_FILE = "stop"


@dataclass(frozen=True)
class Resources:
    """What each trial gets of the cluster."""

    slots: int
    cpus: int
    gpus: float
    environ: Mapping[str, str]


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
    import ray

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
    from ray import tune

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
