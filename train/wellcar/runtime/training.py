"""What a worker does in `wellcar train`."""

import os
import signal

import torch
import torch.distributed as dist

from wellcar.engine.checkpoints import Checkpoints
from wellcar.engine.device import choose_device
from wellcar.engine.session import Result, Surroundings
from wellcar.engine.task import Task
from wellcar.engine.world import World, join_world
from wellcar.job import console
from wellcar.job.errors import UserError
from wellcar.job.heartbeat import Heartbeat, Phase
from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.journal.writer import Journal
from wellcar.runtime import nccl_log
from wellcar.runtime.assembly import assemble, load_task, new_model
from wellcar.runtime.outcome import Outcome, stopped_by
from wellcar.runtime.outputs import write_outputs, write_summary
from wellcar.runtime.system import wake_gently
from wellcar.storage.store import open_store
from wellcar.tracking.user_log import attach


def train(heartbeat: Heartbeat, job: Job) -> Outcome:
    task, world = start_rank(heartbeat, job)
    journal = Journal(job.folders.output / FILE_NAME) if world.leads else None
    attach(journal, lambda: heartbeat.step)
    store = open_store(job.folders.checkpoints).child(job.identity.fingerprint)
    checkpoints = Checkpoints(store, task.settings.keep_checkpoints)
    around = Surroundings(journal, checkpoints, heartbeat, supervised=True, attended=job.attended)
    session = assemble(task, world, around, checkpoints.newest() if world.leads else None)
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
