"""A copy of the model on each rank, under DDP.

Gradients usually travel while the last backward pass of a step still runs. A rank may instead send them after it, and
the others cannot tell: the same buckets travel in the same order. That is slower, but a step that has sent nothing can
be taken again when it runs out of memory, and it can hold a reentrant checkpoint, which DDP cannot see into.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from wellcar.engine.batch_norm import is_batch_norm
from wellcar.engine.batches import Piece
from wellcar.engine.nests import count_bytes


class _Root(nn.Module):
    def __init__(self, objective: nn.Module, outside: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.objective, self.outside = objective, nn.ParameterList(outside)

    def forward(self, *arguments: Any) -> Any:
        """With no arguments, a pass that computes nothing. Its backward pass makes DDP send what there is."""
        if arguments:
            return self.objective(*arguments)
        trained = next(parameter for parameter in self.parameters() if parameter.requires_grad)
        return _NoGradient.apply(trained)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None


class Replicas:
    def __init__(self, objective: nn.Module, outside: Sequence[nn.Parameter]) -> None:
        """`outside` are parameters that are trained but are not the model's, such as those of a loss."""
        # Without the first option DDP rebuilds its buckets after a process's first step, which changes the order of
        # its sums: a resume on three or more ranks would not be exact.
        self.ddp = nn.parallel.DistributedDataParallel(
            _Root(objective, outside), find_unused_parameters=True, gradient_as_bucket_view=True
        )
        # Not as an argument, which would also leave the buffers unequal at the start.
        self.ddp.broadcast_buffers = self._shares_buffers = _trains_with_buffers(objective)
        self.has_collectives = False
        """Whether the model or its loss talks to the other ranks. Known after the first pass."""
        self._reentrant: bool | None = None
        self._collectives: int | None = None
        self._steps = 0
        self._fitted = (0, 0)

    def begin_step(self, last: Piece) -> bool:
        """Whether to send during the `last` piece's backward pass, which is so if one as large has fitted before."""
        if self._shares_buffers:
            # DDP sends them with a step's first forward pass. Were that a real one, a retry would send them again.
            with self.ddp.no_sync():
                self.ddp()
        if self._reentrant is None:
            self._collectives = _collectives_so_far()
        known = all(now <= before for now, before in zip(_extent(last), self._fitted, strict=True))
        return known and self._steps > 1 and not self._reentrant

    def end_step(self, last: Piece) -> None:
        self._steps += 1
        # The first step proves nothing, since the optimizer makes its state after it.
        if self._steps > 1:
            (total, each), before = _extent(last), self._fitted
            self._fitted = max(total, before[0]), max(each, before[1])

    def after_pass(self, loss: torch.Tensor) -> None:
        """The first pass, which sends nothing itself, shows what the model does."""
        if self._reentrant is None:
            self.has_collectives = self._collectives is None or self._collectives != _collectives_so_far()
            seen = _leaves(loss)
            self._reentrant = any(one.grad is not None and id(one) not in seen for one in self.ddp.parameters())

    def send(self) -> None:
        self.ddp().backward()


def _trains_with_buffers(model: nn.Module) -> bool:
    """Batch norm only writes its statistics as it trains, and a buffer that is not saved is a constant."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    others = (module for module in model.modules() if not is_batch_norm(module))
    return any(id(buffer) in saved for module in others for buffer in module.buffers(recurse=False))


def _extent(piece: Piece) -> tuple[int, int]:
    """Its bytes, and those of one sample: with attention, a few long samples take more than many short ones."""
    total = count_bytes(piece.batch)
    return total, total // max(1, piece.size)


def _leaves(loss: torch.Tensor) -> set[int]:
    """The ids of the tensors that its graph leads to, which is how DDP tells the parameters that are in use."""
    visited, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in visited if hasattr(node, "variable")}


def _collectives_so_far() -> int | None:
    """None on a release of torch that does not say."""
    count = getattr(dist.group.WORLD, "_get_sequence_number_for_group", None)
    return count() if count else None
