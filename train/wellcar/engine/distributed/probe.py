"""Try a model on several ranks before its first step.

If the ranks meet inside it, none can retry a step that runs out of memory, so the micro-batch is settled here. A rank
that ran out here would leave the others waiting too. So the trials grow from one sample, each no larger than the last
one's peak shows to be safe.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
import torch.distributed as dist

from wellcar.base import console
from wellcar.engine import randomness
from wellcar.engine.batches.dataset import DatasetBatches, MicroBatch
from wellcar.engine.device import autocast, is_out_of_memory
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.nests import count_bytes
from wellcar.engine.step_choice import takes_own_step

# The rest is for fragmentation, for compiling, and for NCCL's later buffers.
_USABLE = 0.9
_MOST_TRIALS = 6


def probe(parallel: Parallel, batches: DatasetBatches) -> Exception | None:
    """Set `parallel.ranks_meet` and the micro-batch size. If the model fails on a tiny batch, returns its error.

    That is no fault yet, since a loss may need more samples. A real fault comes again in the first step.
    """
    if takes_own_step(parallel.task):
        return None  # It cannot be tried without changing the weights, and has no micro-batches.
    with _without_trace(parallel):
        before = _collectives_so_far()
        size, error = smallest_size(parallel, batches)
        met = parallel.sharded or before is None or before != _collectives_so_far()
        parallel.ranks_meet, failed = parallel.world.any(met or bool(error), bool(error))
        measurable = parallel.world.device.type == "cuda" and not failed
        if parallel.ranks_meet and measurable and not parallel.task.settings.micro_batch_size:
            shrink_to(largest_fitting(parallel, batches, size), batches)
    return error


def shrink_to(size: int, batches: DatasetBatches) -> None:
    if size < batches.micro_batch_size:
        # Only the number of micro-batches matters, and that changes less from one start to the next than the size does.
        micro_batches = math.ceil(batches.micro_batch_size / size)
        batches.micro_batch_size = math.ceil(batches.micro_batch_size / micro_batches)
        console.say(
            f"To fit in memory, each process takes its share of a batch in pieces of {batches.micro_batch_size}."
        )


@contextlib.contextmanager
def _without_trace(parallel: Parallel) -> Iterator[None]:
    """On gradients, buffers, random states, or the shapes that a compiler has seen."""
    model = parallel.model
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with randomness.aside(0, parallel.world.device), torch.compiler.set_stance("force_eager"):
        yield
    model.zero_grad()
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers[name])
    torch.cuda.empty_cache()


def _pass(parallel: Parallel, micro_batch: MicroBatch) -> None:
    with autocast(parallel.precision, parallel.world.device):
        loss = parallel.loss(micro_batch, training=True)
    loss.value.backward()


def smallest_size(parallel: Parallel, batches: DatasetBatches) -> tuple[int, Exception | None]:
    """Batch norm refuses a single sample, and so does code that squeezes. Every rank tries the same ones."""
    failure = None
    for size in (1, 2):
        try:
            _pass(parallel, batches.micro_batch_of([0, batches.samples - 1][:size]))
            return size, None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failure = error.with_traceback(None)  # Its frames hold tensors.
    return 0, failure


def largest_fitting(parallel: Parallel, batches: DatasetBatches, size: int) -> int:
    """The gradients of the last pass are still there, as they are between the micro-batches of a step."""
    if size >= batches.micro_batch_size:
        return size
    world, samples = parallel.world, batches.largest_samples()

    def activations(size: int) -> int:
        """What a pass takes on top of what stays after it, on the rank where that is the most."""
        torch.cuda.reset_peak_memory_stats(world.device)
        before = torch.cuda.memory_allocated(world.device)
        _pass(parallel, batches.micro_batch_of(samples[:size]))
        return int(max(1, *world.everyones(torch.cuda.max_memory_allocated(world.device) - before)))

    needed = activations(size)
    free, _ = torch.cuda.mem_get_info(world.device)
    capacity = free + torch.cuda.memory_reserved(world.device)
    room = min(world.everyones(_USABLE * capacity - torch.cuda.memory_allocated(world.device)))
    # The optimizer's two moments are yet to come, and DDP's buckets.
    allowed = room - max(world.everyones((2 if parallel.sharded else 3) * count_bytes(parallel.gradients())))
    for _ in range(_MOST_TRIALS):
        # Memory grows no faster than the number of samples.
        larger = min(batches.micro_batch_size, int(size * room / needed))
        if needed > allowed or larger <= size:
            break
        more = activations(larger)
        if more > allowed:
            return size + int((larger - size) * (allowed - needed) / (more - needed))
        size, needed = larger, more
    return size


def _collectives_so_far() -> int | None:
    """In all groups. None on a release of torch that does not say, whose models are then all taken to have some."""
    try:
        groups = dist.distributed_c10d._world.pg_map
        return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None
