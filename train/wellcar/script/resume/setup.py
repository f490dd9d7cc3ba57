"""In a worker: the plan for a job's script."""

import os
from pathlib import Path

from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.script.resume.plan import Plan, patience
from wellcar.settings.interval import steps_and_seconds
from wellcar.storage.checkpoint_folder import job_store, local_checkpoints
from wellcar.supervisor.supervise import SAVING_SECONDS


def mailbox_of(job: Job) -> Path:
    return job.scratch / "mailbox"


def plan_resuming(job: Job) -> Plan:
    (mailbox := mailbox_of(job)).mkdir(exist_ok=True)
    return Plan(
        store=job_store(job.folders.checkpoints, job.identity, script=True).location,
        mailbox=str(mailbox),
        every=steps_and_seconds(job.settings.checkpoint_every),
        keep=job.settings.keep_checkpoints,
        local=str(local_checkpoints(job.scratch)) if job.settings.wellcar_restarts else None,
        stop_seconds=patience(float(os.environ[SAVING_SECONDS])),
        auto=job.settings.wellcar_auto_resume,
        journal=str(job.folders.output / FILE_NAME) if job.cluster.is_main else None,
        model_dir=None if job.folders.output.is_relative_to(job.folders.model) else str(job.folders.model),
        on_first_host=job.cluster.is_main,
        hosts=job.cluster.size,
    )
