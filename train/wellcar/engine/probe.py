"""Settle the micro-batch before the first step, for ranks that meet inside the model and so cannot retry a step.

A rank that ran out of memory here would leave the others waiting. So the trials grow from one sample, each no larger
than the last one's peak shows to be safe.
"""

import torch

from wellcar.engine import randomness
from wellcar.engine.batches import DatasetBatches
from wellcar.engine.device import autocast, is_out_of_memory
from wellcar.engine.nests import count_bytes
from wellcar.engine.parallel import Parallel
from wellcar.job import console

# The rest is for fragmentation, for compiling, and for NCCL's later buffers.
_USABLE = 0.9
_MOST_TRIALS = 6


def settle_micro_batch(parallel: Parallel, batches: DatasetBatches) -> None:
    """Try copies of the largest sample, and leave no trace on weights, buffers or random states."""
    model, device = parallel.model, parallel.world.device
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with randomness.aside(0, device):
        size = _largest_fitting(parallel, batches)
    model.zero_grad()
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    torch.cuda.empty_cache()
    if size < batches.piece_size:
        batches.piece_size = size
        console.say(f"To fit in memory, each process takes its share of a batch in pieces of {size}.")


def _largest_fitting(parallel: Parallel, batches: DatasetBatches) -> int:
    world, sample = parallel.world, batches.largest_sample()

    def activations(size: int) -> int:
        """What a pass takes on top of what stays after it, on the rank where that is the most."""
        torch.cuda.reset_peak_memory_stats(world.device)
        before = torch.cuda.memory_allocated(world.device)
        with autocast(parallel.precision, world.device):
            loss = parallel.loss(batches.copies(sample, size), training=True)
        loss.value.backward()
        return int(max(1, *world.everyones(torch.cuda.max_memory_allocated(world.device) - before)))

    size = 1
    try:
        activations(size)  # This makes the gradients, which stay, as they do between the pieces of a step.
    except (ValueError, RuntimeError, IndexError) as error:
        # Batch norm refuses a single sample, and so does code that squeezes. Every rank has tried the same one.
        if is_out_of_memory(error):
            raise
        activations(size := 2)
    needed = activations(size)
    free, _ = torch.cuda.mem_get_info(world.device)
    capacity = free + torch.cuda.memory_reserved(world.device)
    room = min(world.everyones(_USABLE * capacity - torch.cuda.memory_allocated(world.device)))
    allowed = room - max(world.everyones(_yet_to_come(parallel)))
    for _ in range(_MOST_TRIALS):
        # Memory grows no faster than the number of samples.
        larger = min(batches.piece_size, int(size * room / needed))
        if needed > allowed or larger <= size:
            break
        more = activations(larger)
        if more > allowed:
            return size + int((larger - size) * (allowed - needed) / (more - needed))
        size, needed = larger, more
    return size


def _yet_to_come(parallel: Parallel) -> int:
    """The optimizer's two moments, and DDP's buckets."""
    return (2 if parallel.sharded else 3) * count_bytes(parallel.gradients())
