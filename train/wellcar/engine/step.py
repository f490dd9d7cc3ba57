"""One optimizer step on one global batch. Nothing here reads a value from the device."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from wellcar.engine import shortcuts
from wellcar.engine.batches import Piece, Share
from wellcar.engine.compiling import keep_gradients, uses_cuda_graphs
from wellcar.engine.device import autocast, choose_precision
from wellcar.engine.parallel import Parallel
from wellcar.engine.task import Loss
from wellcar.job.settings import Settings

Count = int | float | torch.Tensor


def weigh(loss: Loss, piece: Piece) -> tuple[torch.Tensor, torch.Tensor]:
    """A piece's summed loss, and its count."""
    value = loss.value.float()
    count = piece.size if loss.count is None or not piece.size else loss.count
    weight = count.to(value) if isinstance(count, torch.Tensor) else value.new_full((), count)
    # The mean over no tokens is NaN.
    return torch.where(weight > 0, value, 0) * weight, weight


class Stepper:
    def __init__(self, parallel: Parallel, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
        self.parallel, self.optimizer, self._world = parallel, optimizer, parallel.world
        self.precision = choose_precision(settings.precision, self._world.device)
        self.scaler = torch.amp.GradScaler(self._world.device.type) if self.precision == "fp16" else None
        self._clip_norm, self._nominal = settings.clip_norm, settings.batch_size
        self._graphed = uses_cuda_graphs(settings)

    def backward(self, share: Share) -> tuple[torch.Tensor, Count]:
        """Leave the gradients of the global batch's mean loss. Returns that loss, and the count that it covers."""
        shortcuts.zero_grad(self.optimizer)
        if self._world.size > 1 or len(share.pieces) > 1:
            return self._accumulate(share.pieces)
        loss = self._forward(share.pieces[0])
        self._backward(loss.value)
        # A copy, since CUDA graphs write each step's output over the last, and the meter reads it later.
        return loss.value.detach().clone(), share.samples if loss.count is None else loss.count

    def update(self) -> None:
        if self._clip_norm:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parallel.model.parameters(), self._clip_norm)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            shortcuts.step(self.optimizer)

    def _accumulate(self, pieces: list[Piece]) -> tuple[torch.Tensor, torch.Tensor]:
        # The true count is known only after the last piece on the last rank. Until then a nominal one keeps the
        # gradients at about their size, which fp16 needs.
        sums: Any = 0
        summing = None
        for piece in pieces:
            with contextlib.nullcontext() if piece is pieces[-1] else self.parallel.accumulating():
                total, count = weigh(self._forward(piece), piece)
                sums = sums + torch.stack([total.detach(), count])
                if self._world.size > 1 and piece is pieces[-1]:
                    summing = dist.all_reduce(sums, async_op=True)  # It travels during the backward pass.
                self._backward(total / self._nominal)
            if self._graphed and piece is pieces[0] and len(pieces) > 1:
                keep_gradients(self.parallel.model)
        if summing:
            summing.wait()
        divisor = torch.where(sums[1] > 0, sums[1], 1)
        with torch.no_grad():
            # The ranks' gradients have been averaged, not summed.
            torch._foreach_mul_(self.parallel.gradients(), self._nominal * self._world.size / divisor)
        return sums[0] / divisor, sums[1]

    def _forward(self, piece: Piece) -> Loss:
        with autocast(self.precision, self._world.device):
            return self.parallel.loss(piece.batch, training=True)

    def _backward(self, value: torch.Tensor) -> None:
        (self.scaler.scale(value) if self.scaler else value).backward()
