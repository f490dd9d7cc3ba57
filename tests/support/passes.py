"""Take batches as the loop does, on one rank or on several."""

import io
import multiprocessing
import os
import pickle
import traceback

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from wellcar import Settings
from wellcar.base.processes import wake_gently
from wellcar.engine.batches.sources import batches_for
from wellcar.engine.checkpoint.single_file import read_state, write_state
from wellcar.engine.checkpoint.snapshot import Snapshot
from wellcar.engine.distributed.world import World, join_world

ALONE = World(torch.device("cpu"))


def open_stream(make, world=ALONE, state=None, name="train", collate=default_collate, **settings):
    """As a job does: the model is tried on several ranks before a checkpoint is loaded."""

    def seeded():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return make()

    batches = batches_for(name, seeded(), collate, Settings(**{"batch_size": 4, **settings}), world)
    batches.reader.rebuild = seeded
    if world.size > 1 and name == "train":
        batches.first_batches()
    if state:
        batches.load_state_dict(state)
    return batches


def saved(batches):
    write_state(Snapshot(keep=True).take({"batches": batches.state_dict()}), file := io.BytesIO())
    file.seek(0)
    return read_state(file)["batches"]


def take(batches, epochs=1, states=None):
    """Each step's samples as (epoch, id, noise). `states` gains every checkpoint, with the steps that it has done."""
    steps = []
    while batches.epoch < epochs:
        for share in batches:
            torch.rand(len(steps))  # As a model does.
            parts = [part.batch for part in share.micro_batches if part.size]
            rows = [zip(part["id"].tolist(), part["noise"].tolist(), strict=True) for part in parts]
            steps.append([(batches.epoch, *row) for some in rows for row in some])
            batches.position += 1
            if states is not None:
                states.append((len(steps), saved(batches)))
        batches.next_epoch()
        if states is not None:
            states.append((len(steps), saved(batches)))
    return steps


def ids(steps, epoch=0):
    return [number for step in steps for when, number, _ in step if when == epoch]


def on_ranks(count, folder, body):
    """What `body(world)` returns in each of `count` processes."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(rank, count, folder, body)) for rank in range(count)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * count
    return [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(count)]


def _rank(rank, count, folder, body):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count))
    wake_gently()
    try:
        result = body(join_world(torch.device("cpu"), (folder / f"group-{count}").as_uri()))
        (folder / f"rank-{rank}").write_bytes(pickle.dumps(result))
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # The other ranks then lose their peer, and end too.
