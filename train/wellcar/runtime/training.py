"""What a worker does in `wellcar train`."""

import os
import signal

import torch
import torch.distributed as dist

from wellcar.engine.checkpoints import Checkpoints
from wellcar.engine.device import choose_device
from wellcar.engine.session import Result, Surroundings
from wellcar.engine.world import World, join_world
from wellcar.job import console
from wellcar.job.heartbeat import Heartbeat, Phase
from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.journal.writer import Journal
from wellcar.runtime.assembly import assemble, load_task, new_model
from wellcar.runtime.outcome import Outcome, stopped_by
from wellcar.runtime.outputs import write_outputs, write_summary
from wellcar.runtime.system import wake_gently
from wellcar.runtime.transport import ask_nccl_to_log, describe_transport
from wellcar.storage.store import open_store
from wellcar.tracking.user_log import attach


def train(heartbeat: Heartbeat, job: Job) -> Outcome:
    task = load_task(job)
    world = join_ranks(job)
    journal = Journal(job.folders.output / FILE_NAME) if world.leads else None
    attach(journal, lambda: heartbeat.step)
    store = open_store(job.folders.checkpoints).child(job.identity.fingerprint)
    checkpoints = Checkpoints(store, task.settings.keep_checkpoints)
    around = Surroundings(journal, checkpoints, heartbeat, supervised=True, attended=job.attended)
    heartbeat.beat(Phase.PREPARING_DATA)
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


def join_ranks(job: Job) -> World:
    device = choose_device(job.settings.device)
    if device.type == "cpu" and os.environ["WORLD_SIZE"] != "1":
        wake_gently()
    if job.cluster.size == 1:
        # One host needs no port, so any number of jobs can run side by side.
        return join_world(device, (job.scratch / "rendezvous").as_uri())
    log = job.scratch / "nccl.log"
    if device.type == "cuda":
        ask_nccl_to_log(log)
    world = join_world(device)
    if device.type == "cuda":
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL connects on first use.
        console.say(describe_transport(log.read_text(errors="replace") if log.exists() else ""))
    return world
