"""Keep gradients equal on all ranks in a task's own step, which DDP cannot wrap: it has any number of passes.

The ranks meet after each backward pass, before each optimizer's step, and at the end. There they tell each other which
gradients have changed, on the CPU, and average those. A rank that has left out a pass joins in from its next meeting.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from wellcar.base.errors import UserError
from wellcar.engine.distributed.world import World

_BUCKET_BYTES = 32 << 20
BACKWARD = "ends a backward pass"


class Stamps:
    """Tells which gradients have changed since they were stamped, without reading their values."""

    def __init__(self) -> None:
        self._stamps: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], Any]] = {}

    def stamp(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._stamps[parameter] = weakref.ref(parameter.grad), _version(parameter.grad)

    def has_changed(self, parameter: torch.Tensor) -> bool:
        gradient, stamp = parameter.grad, self._stamps.get(parameter)
        return gradient is not None and not (stamp and stamp[0]() is gradient and stamp[1] == _version(gradient))


class Averaging:
    def __init__(self, world: World, places: Sequence[str]) -> None:
        """`places` are where ranks meet, beside the end of a backward pass. Each completes "rank 1 ..."."""
        self._world, self._places = world, [BACKWARD, *places]
        self._parameters: Sequence[nn.Parameter] = ()
        self._averaged = Stamps()
        self._samples = 0
        self._queued = False
        self.count: float | torch.Tensor | None = None
        """What the running backward pass's loss is a mean over, if that is not the samples."""

    def begin(self, parameters: Sequence[nn.Parameter], samples: int) -> None:
        self._parameters, self._samples, self._queued = parameters, samples, False
        self._averaged.stamp(parameters)

    def accumulated(self) -> None:
        """A backward pass has reached a parameter. Without torch's private queue, the next meeting does the work."""
        engine = getattr(torch.autograd.Variable, "_execution_engine", None)
        if not self._queued and engine and hasattr(engine, "queue_callback"):
            self._queued = True
            engine.queue_callback(self._after_backward)

    def meet(self, place: str, flag: bool = False) -> bool:
        """Returns whether any rank has set the `flag`."""
        parameters, world = self._parameters, self._world
        while True:
            changed = [self._averaged.has_changed(parameter) for parameter in parameters]
            sparse = [parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters]
            here = [place == one for one in self._places]
            told = world.sum([self._samples, flag, self.count is not None, *here, *changed, *sparse])
            (samples, flags, counted), told = told[:3], told[3:]
            ranks_at, told = dict(zip(self._places, told, strict=False)), told[len(here) :]
            due = {one: bool(told[len(parameters) + index]) for index, one in enumerate(parameters) if told[index]}
            if due:
                self._average(due, self._share_of_count() if counted else self._share_of(samples))
            if place == BACKWARD or ranks_at[place] == world.size:
                return bool(flags)
            if not ranks_at[BACKWARD]:
                first, second, *_ = (one for one, ranks in ranks_at.items() if ranks)
                raise UserError(
                    f"In train_step, one rank {first} while another {second}. Every rank must step the same "
                    "optimizers in the same order, so decide that by run.step, and not by a rank's own batch or loss."
                )

    def _after_backward(self) -> None:
        self._queued = False
        self.meet(BACKWARD)

    def _share_of(self, samples: int) -> torch.Tensor:
        share = self._samples / samples if samples else 1 / self._world.size
        return torch.full((), share, dtype=torch.float64, device=self._world.device)

    def _share_of_count(self) -> torch.Tensor:
        count = torch.zeros((), dtype=torch.float64, device=self._world.device)
        if self._samples and self.count is not None:
            count += self.count
        total = count.clone()
        dist.all_reduce(total)
        return torch.where(total > 0, count / total, 1 / self._world.size)

    @torch.no_grad()
    def _average(self, due: dict[nn.Parameter, bool], share: torch.Tensor) -> None:
        """`due` says of each parameter whether its gradient is sparse. What was equal on all ranks stays so."""

        def average(flat: torch.Tensor) -> None:
            # A filler's gradients may be NaN.
            dist.all_reduce(flat.mul_(share).masked_fill_(share == 0, 0))

        gradients = [torch.zeros_like(one) if one.grad is None else one.grad.to_dense() for one in due]
        in_buckets(gradients, average)
        for (parameter, is_sparse), gradient in zip(due.items(), gradients, strict=True):
            parameter.grad = gradient.to_sparse(1) if is_sparse else gradient
        self._averaged.stamp(due)


def from_first_rank(tensors: Iterable[torch.Tensor]) -> None:
    in_buckets(tensors, lambda flat: dist.broadcast(flat.view(torch.uint8), 0))


@torch.no_grad()
def in_buckets(tensors: Iterable[torch.Tensor], change: Callable[[torch.Tensor], object]) -> None:
    """Change the tensors in place, many at a time, as one flat tensor."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        change(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[torch.dtype, list[torch.Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        kind = tensor.dtype
        filling.setdefault(kind, []).append(tensor)
        sizes[kind] = sizes.get(kind, 0) + tensor.nbytes
        if sizes[kind] >= _BUCKET_BYTES:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()


def _version(tensor: torch.Tensor) -> Any:
    """torch counts a tensor's changes in place. Without that private name, every gradient is taken to have changed."""
    return getattr(tensor, "_version", object())
