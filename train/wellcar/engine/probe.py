"""Settle the micro-batch before the first step. With several ranks, running out of memory later cannot be undone."""

import torch
from torch import nn

from wellcar.engine import randomness
from wellcar.engine.batches import DatasetBatches
from wellcar.engine.device import autocast, choose_precision, is_out_of_memory
from wellcar.engine.parallel import task_loss
from wellcar.engine.task import Task
from wellcar.engine.world import World
from wellcar.job import console


def settle_micro_batch(task: Task, model: nn.Module, batches: DatasetBatches, world: World) -> None:
    """Try the next batch on the bare model, with no trace left on weights, buffers or random states.

    A model that is yet to be sharded is tried whole, which errs on the small side.
    """
    before = batches.piece_size
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with randomness.aside(0, world.device):
        while not _fits(task, model, batches, world.device) and batches.shrink():
            pass
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    if task.settings.strategy == "fsdp":
        model.cpu()
    # The trials leave nearly all of the GPU in torch's cache, and NCCL has yet to allocate its own buffers.
    torch.cuda.empty_cache()
    batches.piece_size = world.broadcast(min(world.gather(batches.piece_size), default=None))
    if batches.piece_size < before:
        console.say(f"To fit in memory, each process takes its share of a batch in pieces of {batches.piece_size}.")


def _fits(task: Task, model: nn.Module, batches: DatasetBatches, device: torch.device) -> bool:
    position, batches.position = batches.position, 0
    try:
        model.to(device)
        # Room for what training adds: two optimizer moments, DDP's buckets and accumulated gradients.
        # Sharded, all of that is no more than the whole weights and gradients that are here.
        trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        _reserve = torch.empty(0 if task.settings.strategy == "fsdp" else 4 * trained, dtype=torch.uint8, device=device)
        with autocast(choose_precision(task.settings.precision, device), device):
            loss = task_loss(task, model, next(iter(batches)).pieces[0].batch)
        loss.value.backward()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        batches.position = position
        model.zero_grad()
    return True
