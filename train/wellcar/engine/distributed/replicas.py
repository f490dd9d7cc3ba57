"""A copy of the model on each rank, under DDP.

Gradients usually travel while the last backward pass of a step still runs. A rank may instead hold them back and send
them after it: the same buckets then travel in the same order. That is slower, but a step that has sent nothing can be
taken again when it runs out of memory, and it can hold a reentrant checkpoint, which DDP cannot see into.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from wellcar.engine.batches.dataset import MicroBatch
from wellcar.engine.distributed.batch_norm import is_batch_norm
from wellcar.engine.nests import count_bytes


class _Root(nn.Module):
    def __init__(self, objective: nn.Module, outside: Sequence[nn.Parameter], device: torch.device) -> None:
        super().__init__()
        self.objective = objective
        # DDP sends only once some parameter has a gradient. This one gives it that, and stays zero.
        self.beside = nn.ParameterList([*outside, nn.Parameter(torch.zeros((), device=device))])

    def forward(self, *arguments: Any) -> Any:
        """With no arguments, a pass that computes nothing. Its backward pass makes DDP send what there is."""
        zero = self.beside[-1]
        if not arguments:
            return zero.clone()
        loss, count = self.objective(*arguments)
        # A parameter that is left unused makes the host wait. A loss that has no gradient must still be refused.
        return loss + zero if loss.requires_grad else loss, count


class Replicas:
    def __init__(
        self,
        objective: nn.Module,
        outside: Sequence[nn.Parameter],
        device: torch.device,
        trained: Collection[nn.Parameter],
        is_first: bool,
    ) -> None:
        """`outside` are parameters that are trained but are not the model's, such as those of a loss.

        Only the gradients of the `trained` travel. The first Replicas of a model gives each rank the weights of rank 0.
        """
        frozen = [parameter for parameter in trained if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad = True
        # Without the first option DDP rebuilds its buckets after a process's first step, which changes the order of
        # its sums: a resume on three or more ranks would not be exact.
        self.ddp = nn.parallel.DistributedDataParallel(
            _Root(objective, outside, device),
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            init_sync=is_first,
        )
        for parameter in frozen:
            parameter.requires_grad = False
        # Not as an argument, which would also leave the buffers unequal at the start.
        self.ddp.broadcast_buffers = self._shares_buffers = bool(training_buffers(objective))
        self._reentrant: bool | None = None
        self._steps = 0
        self._fitted = (0, 0)

    def begin_step(self, last: MicroBatch, may_retry: bool) -> bool:
        """Whether to send during the `last` micro-batch's backward pass.

        Without `may_retry` the answer is the same on every rank, as it must be if that pass has collectives of its own.
        """
        if self._shares_buffers:
            # DDP sends them with a step's first forward pass. Were that a real one, a retry would send them again.
            with self.ddp.no_sync():
                self.ddp()
        if self._steps == 0 or self._reentrant:
            return False
        fits = self._steps > 1 and all(now <= before for now, before in zip(_extent(last), self._fitted, strict=True))
        return fits or not may_retry

    def after_pass(self, loss: torch.Tensor) -> None:
        """A reentrant checkpoint shows in the first pass, as a gradient that the loss's graph does not lead to."""
        if self._reentrant is None:
            seen = leaves_of(loss)
            self._reentrant = any(one.grad is not None and one not in seen for one in self.ddp.parameters())

    def send(self) -> None:
        if self._steps == 0:
            torch.cuda.empty_cache()  # NCCL has yet to allocate the buffers for tensors of this size.
        self.ddp().backward()

    def end_step(self, last: MicroBatch) -> None:
        self._steps += 1
        # The first step proves nothing, since the optimizer makes its state after it.
        if self._steps > 1:
            (total, each), before = _extent(last), self._fitted
            self._fitted = max(total, before[0]), max(each, before[1])


def training_buffers(model: nn.Module) -> list[torch.Tensor]:
    """Batch norm only writes its statistics as it trains, and a buffer that is not saved is a constant."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    others = (module for module in model.modules() if not is_batch_norm(module))
    return [buffer for module in others for buffer in module.buffers(recurse=False) if id(buffer) in saved]


def _extent(micro_batch: MicroBatch) -> tuple[int, int]:
    """Its bytes, and those of one sample: with attention, a few long samples take more than many short ones."""
    total = count_bytes(micro_batch.batch)
    return total, total // max(1, micro_batch.size)


def leaves_of(loss: torch.Tensor) -> set[torch.Tensor]:
    """The tensors that its graph leads to, which is how DDP tells the parameters that are in use."""
    return {node.variable for node in nodes_of(loss) if hasattr(node, "variable")}


def nodes_of(loss: torch.Tensor) -> set[Any]:
    visited, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [following for following, _ in node.next_functions]
    return visited
