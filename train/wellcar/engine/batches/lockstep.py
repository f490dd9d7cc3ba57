"""Keep ranks in step when each loads a stream of its own, and none knows how long the others' are."""

from typing import NoReturn

import torch
import torch.distributed as dist

from wellcar.engine.batches.dataset import MicroBatch, RankBatch
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import map_tensors
from wellcar.engine.stop import Stopped

_GIVES_UP = -1


def in_step(world: World, own: list[MicroBatch], limit: int, tokens: int = 0) -> RankBatch | None:
    """This rank's share of the next batch, or None once every rank's stream has ended. Every rank must call this.

    `own` is on the CPU, in micro-batches of at most `limit` samples, and is empty if this rank's stream has ended.
    """
    samples = sum(micro_batch.size for micro_batch in own)
    if world.size == 1:
        return RankBatch(own, samples, tokens) if own else None
    counts, limits, every_samples, every_tokens = _exchange(world, [len(own), limit, samples, tokens])
    if _GIVES_UP in counts:
        raise Stopped
    if not any(counts):
        return None
    filler = own[0].batch if own else None
    if not all(counts):
        # A batch of this rank's own would differ after a resume, and with it batch norm's statistics.
        lender = min((rank for rank, count in enumerate(counts) if count), key=limits.__getitem__)
        # A view would be pickled with all the memory that it is a part of.
        lent = [map_tensors(filler, torch.clone) if world.rank == lender else None]
        dist.broadcast_object_list(lent, lender, group=world.control)
        filler = filler if own else lent[0]
    # Ranks that meet inside the model have one limit, and must take equally many passes.
    passes = max(counts) if len(set(limits)) == 1 else 1
    # Each is a copy, since a loss may change its batch.
    fillers = [MicroBatch(map_tensors(filler, torch.clone), 0) for _ in range(passes - len(own))]
    return RankBatch([*own, *fillers], sum(every_samples), sum(every_tokens))


def stop_together(world: World) -> NoReturn:
    """In place of `in_step`, for a rank that a stop keeps from waiting for its batch. The others stop too."""
    if world.size > 1:
        _exchange(world, [_GIVES_UP, 0, 0, 0])
    raise Stopped


def _exchange(world: World, numbers: list[int]) -> list[list[int]]:
    """For each of the numbers, every rank's."""
    table = torch.zeros(world.size, len(numbers), dtype=torch.int64)
    table[world.rank] = torch.tensor(numbers)
    dist.all_reduce(table, group=world.control)
    return table.T.tolist()
