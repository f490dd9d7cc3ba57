"""Read what `wellcar tune` was asked for, and make the sweep's own Job of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from wellcar.base.errors import UserError
from wellcar.job.job import Job
from wellcar.settings.job_file import read_job_file
from wellcar.settings.sweep import Sweep, objective_from, read_sweep
from wellcar.settings.values import canonical, merge
from wellcar.staging.identity import place_job
from wellcar.staging.request import Request

# `metric` and `mode` are `monitor` and `monitor_mode` on the command line.
FLAGS = ("trials", "stop_early", "grace_epochs", "parallel", "gpus_per_trial", "cpus_per_trial", "address")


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
    flags = {name: value for name, value in request.values.items() if canonical(name) in FLAGS}
    section = read_job_file(settings.config).sections.get("sweep") if settings.config else None
    sweep = read_sweep(section, flags | objective_from(given))
    if varied := [name for name in given if canonical(name) in sweep.space]:
        raise UserError(f"--{varied[0]} would have no effect, since the sweep varies it. Take it out of sweep.space.")
    values = {name: value for name, value in request.values.items() if name not in flags}
    request = dataclasses.replace(request, values=merge(values, sweep.objective))
    return request, sweep


def sweep_job(job: Job, request: Request, sweep: Sweep) -> Job:
    """`job` is what the request resolves to without the sweep."""
    settings = job.settings
    # Trials of different lengths do not compare, so the length counts here. The number of trials does not.
    length = {name: getattr(settings, name) for name in ("epochs", "max_steps") if name in settings.model_fields_set}
    space = {name: [dimension.kind, dimension.values] for name, dimension in sweep.space.items()}
    shared = {name: value for name, value in {**job.identity.settings, **length}.items() if name not in space}
    identity = dataclasses.replace(job.identity, settings={**shared, "sweep": space})
    label = f"{str(settings.task).rpartition(':')[2].lower()}-sweep"
    name, identity, folders = place_job(request, label, identity, job.channels)
    return dataclasses.replace(job, name=name, identity=identity, folders=folders)
