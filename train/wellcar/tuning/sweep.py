"""Read what `wellcar tune` was asked for, and make the sweep's own Job of it."""

import contextlib
import dataclasses
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError
from wellcar.job.job import Job
from wellcar.settings.job_file import read_job_file
from wellcar.settings.sweep import Sweep, SweepSettings, check_space, objective_from, read_sweep
from wellcar.settings.values import canonical, merge
from wellcar.staging import resolve as staging
from wellcar.staging.folders import choose_folders
from wellcar.staging.request import Request
from wellcar.staging.requirements import installed_requirements
from wellcar.tasks.catalogue import BUILT_IN, settings_class, task_class
from wellcar.tuning.actor import put_first

# `metric` and `mode` are `monitor` and `monitor_mode` on the command line.
_FLAGS = ("trials", "stop_early", "grace_epochs", "parallel", "gpus_per_trial", "cpus_per_trial", "address")


def usage() -> str:
    flags = "\n".join(f"  --{name:<16}{SweepSettings.model_fields[name].description}" for name in _FLAGS)
    return textwrap.dedent("""\
        usage: wellcar tune job.yaml [--setting VALUE ...]

        Runs the search that the job file describes, or goes on with it:

          sweep: {{trials: 8, space: {{lr: {{loguniform: [1e-4, 1e-1]}}, batch_size: [64, 256]}}}}

        {}

        Every setting of `wellcar train --help` can be given too, and holds for all trials.""").format(flags)


def read_plan(request: Request, given: Mapping[str, Any]) -> tuple[Request, Sweep]:
    """The sweep, and the request without the sweep's own flags. `given` are the command line's values."""
    settings = request.settings
    if settings.script:
        raise UserError(
            "tune runs tasks, not scripts. To tune your own code, call Ray Tune from it, and give Trainer the "
            "callbacks RayTuneReport and RayTuneCheckpoint; or use the platform's own tuner."
        )
    if request.cluster.size > 1 or (settings.processes or 1) > 1 or ":" in settings.device:
        raise UserError(
            "Each trial is one process, on a GPU that Ray chooses. Leave out processes, hosts and the device's "
            "number; for several machines, give the address of a Ray cluster."
        )
    if settings.resume_from:
        raise UserError("A sweep resumes by itself, from its checkpoint_dir. To start from a model, give init_from.")
    flags = {name: value for name, value in request.values.items() if canonical(name) in _FLAGS}
    section = read_job_file(settings.config).sections.get("sweep") if settings.config else None
    sweep = read_sweep(section, flags | objective_from(given))
    if varied := [name for name in given if canonical(name) in sweep.space]:
        raise UserError(f"--{varied[0]} would have no effect, since the sweep varies it. Take it out of sweep.space.")
    values = {name: value for name, value in request.values.items() if name not in flags}
    request = dataclasses.replace(request, values=merge(values, sweep.objective))
    staging.check_early(request)
    return request, sweep


def stage_sweep(request: Request, sweep: Sweep, scratch: Path) -> Job:
    job = staging.build_job(request, staging.fetch_channels(request.sources, scratch), scratch)
    task, settings = str(job.settings.task), job.settings
    # Trials of different lengths do not compare, so the length counts here. The number of trials does not.
    length = {name: getattr(settings, name) for name in ("epochs", "max_steps") if name in settings.model_fields_set}
    space = {name: [dimension.kind, dimension.values] for name, dimension in sweep.space.items()}
    shared = {name: value for name, value in {**job.identity.settings, **length}.items() if name not in space}
    identity = dataclasses.replace(job.identity, settings={**shared, "sweep": space})
    label = settings.run_name or f"{task.rpartition(':')[2].lower()}-sweep"
    name = f"{label}-{identity.fingerprint[:8]}"
    return dataclasses.replace(
        job,
        name=settings.run_name or request.platform.job_name or name,
        identity=identity,
        folders=choose_folders(request, name, job.channels),
    )


@contextlib.contextmanager
def project_path(job: Job) -> Iterator[list[str]]:
    """The folders that a user's task imports from. Actors run Ray's interpreter, not that of the overlay."""
    with installed_requirements(job) as python:
        folders = [job.settings.source_dir] if job.settings.source_dir else []
        if python != sys.executable:
            folders.append(sysconfig.get_path("purelib", "venv", {"base": str(Path(python).parents[1])}))
        put_first(folders)
        yield folders


def check_sweep(job: Job, sweep: Sweep) -> None:
    task = str(job.settings.task)
    check_space(
        sweep, settings_class(task) if task in BUILT_IN else task_class(task).Settings, job.values, job.optional
    )
