"""What a worker does in `wellcar train`."""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.base.processes import wake_gently
from wellcar.engine.checkpoint.format import Checkpoints
from wellcar.engine.device import choose_device
from wellcar.engine.distributed.world import World, join_world
from wellcar.engine.reporter import summarize
from wellcar.engine.session import Result, RunIO
from wellcar.engine.task import Task
from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.journal.writer import Journal
from wellcar.model.write import write_model
from wellcar.storage.store import open_store
from wellcar.supervisor import nccl_log
from wellcar.supervisor.outcome import Outcome, stopped_by
from wellcar.tracking.user_log import attach
from wellcar.worker.assembly import assemble, load_task, new_model


def train(heartbeat: Heartbeat, job: Job) -> Outcome:
    task, world = start_rank(heartbeat, job)
    journal = Journal(job.folders.output / FILE_NAME) if world.is_main else None
    attach(journal, lambda: heartbeat.step)
    store = open_store(job.folders.checkpoints).child(job.identity.fingerprint)
    checkpoints = Checkpoints(store, task.settings.keep_checkpoints)
    around = RunIO(journal, checkpoints, heartbeat, supervised=True, attended=job.attended)
    session = assemble(task, world, around, checkpoints.newest() if world.is_main else None)
    if journal:
        write_summary(journal, session.state.model)

    def export(result: Result) -> None:
        model = session.state.model
        if session.state.parallel.sharded:
            model = new_model(task)
            model.load_state_dict(result.weights)
        write_outputs(result, task, model.eval(), job.folders.model, journal)

    result = session.run(export)
    if dist.is_initialized():
        dist.destroy_process_group()
    return Outcome() if result.complete else stopped_by(session.stop_signal or signal.SIGTERM)


def start_rank(heartbeat: Heartbeat, job: Job) -> tuple[Task, World]:
    several = os.environ["WORLD_SIZE"] != "1"
    if several:
        _check_enough_gpus(job)
        choose_device(job.settings.device)  # Or what a task's file puts on a GPU would land on GPU 0, on every rank.
    task = load_task(job)
    device = choose_device(job.settings.device)
    if device.type == "cpu" and several:
        wake_gently()
    # One host needs no port, so any number of jobs can run side by side.
    rendezvous = (job.scratch / "rendezvous").as_uri() if job.cluster.size == 1 else "env://"
    world = join_world(device, rendezvous, job.settings.stall_timeout)
    if device.type == "cuda" and several:
        _connect_gpus(world, heartbeat)
        if job.cluster.size > 1:
            log = nccl_log.read(os.environ.get(nccl_log.FILE_VARIABLE, ""), os.getpid())
            console.say(nccl_log.describe_transport(log))
    heartbeat.beat(Phase.PREPARING_DATA)
    return task, world


def _check_enough_gpus(job: Job) -> None:
    """The supervisor counts them without CUDA. Under an outside launcher, each rank may see only its own."""
    ranks, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), 0 if job.settings.device == "cpu" else torch.cuda.device_count()
    if job.cluster.local_rank is None and 0 < gpus < ranks:
        raise UserError(
            f"This host has {ranks} processes, each of which needs a GPU, but CUDA shows {gpus}. "
            f"Check CUDA_VISIBLE_DEVICES, or set processes to {gpus}."
        )


def _connect_gpus(world: World, heartbeat: Heartbeat) -> None:
    """NCCL connects on first use, and that is where a faulty link hangs. With every rank here, waiting is a stall."""
    world.barrier()
    heartbeat.beat(Phase.CONNECTING_THE_GPUS)
    dist.all_reduce(total := torch.zeros(1, device=world.device))
    total.item()


def write_summary(journal: Journal, model: nn.Module) -> None:
    path = journal.path.with_name("model_summary.txt")
    path.write_text(summarize(model), encoding="utf-8")
    journal.artifact(path)


def write_outputs(result: Result, task: Task, model: nn.Module, folder: Path | None, journal: Journal | None) -> None:
    if folder:
        write_model(folder, task, model, result.weights, result.metrics, result.complete)
        if not result.complete:
            console.say(f"The model so far is in {folder}, marked incomplete.")
    if journal:
        path = journal.path.with_name("metrics.json")
        path.write_text(json.dumps(result.metrics, indent=1) + "\n")
        journal.artifact(path)
        if folder:
            journal.artifact(folder, "model")
