"""This process's place among the ranks, and the few ways in which ranks talk."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The supervisor tells a frozen peer from a slow one, which a time-out here could not.
_NEVER = timedelta(days=7)
# NCCL's own limit is a backstop. It comes this long after the supervisor's, which says more about the cause.
_NCCL_GRACE = timedelta(minutes=10)
# Beside a step this long, waiting for a vote costs nothing, and one more step could cost a stop its time.
_LONG_STEP_SECONDS = 1.0


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    control: Any = None
    """A gloo group. What the hosts decide travels on the CPU, so that reading it never waits for the GPU."""
    timeout: timedelta = _NEVER
    """Of the groups that carry the model's tensors."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def any(self, *flags: bool) -> tuple[bool, ...]:
        """For each flag, whether any rank has it set."""
        if self.size == 1:
            return flags
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self.control)
        return tuple(map(bool, votes.tolist()))

    def sum(self, numbers: list[int]) -> list[int]:
        """Each number's sum over the ranks."""
        sums = torch.tensor(numbers, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(sums, group=self.control)
        return sums.tolist()

    def barrier(self) -> None:
        self.any(False)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, 0, group=self.control)
        return box[0]

    def broadcast_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor, on the CPU. On other ranks `tensor` gives only the shape and type."""
        shared = tensor.cpu().contiguous() if self.is_main else torch.empty(tensor.shape, dtype=tensor.dtype)
        dist.broadcast(shared.view(-1).view(torch.uint8), 0, group=self.control)
        return shared

    def send(self, tensor: torch.Tensor, to: int) -> None:
        dist.send(tensor.contiguous().view(-1).view(torch.uint8), to, group=self.control)

    def receive(self, into: torch.Tensor, source: int) -> None:
        dist.recv(into.view(-1).view(torch.uint8), source, group=self.control)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on rank 0. The others get an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None, 0, group=self.control)
        return values

    def everyones(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values: list[Any] = self.broadcast(self.gather(value))
        return values

    @contextlib.contextmanager
    def first_on_each_host(self) -> Iterator[None]:
        """Let local rank 0 run the block before the others, which then find its caches and downloads."""
        if self.local_rank != 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()


def join_world(device: torch.device, rendezvous: str = "env://", stall_timeout: float = 0) -> World:
    """Join the ranks that torchrun's variables describe, if there are several."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=stall_timeout) + _NCCL_GRACE if backend == "nccl" and stall_timeout else _NEVER
    if not dist.is_initialized():
        if size == 1:
            return World(device)
        # With `device_id`, NCCL would connect in here, before the ranks could agree that all have come.
        dist.init_process_group(backend, rendezvous, timeout, world_size=size, rank=rank)
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    control = dist.new_group(backend="gloo", timeout=_NEVER)
    return World(device, dist.get_rank(), dist.get_world_size(), local_rank, local_size, control, timeout)


class Votes:
    """Each vote travels during the next step, and is read after it. Every rank must make the same calls."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._travelling: tuple[dist.Work, torch.Tensor] | None = None
        self._long_steps = True
        self._last = time.monotonic()

    def cast(self, stop: bool, save: bool) -> tuple[bool, bool]:
        """Whether any rank wants to stop, and whether any wants to save, as far as is known by now."""
        if self._world.size == 1:
            return stop, save
        now = time.monotonic()
        votes = torch.tensor([stop, save, now - self._last > _LONG_STEP_SECONDS], dtype=torch.int32)
        self._last = now
        stop, save = self.collect()
        # Until the loop has acted on an answer, a new vote would only repeat it.
        if not (stop or save):
            self._travelling = dist.all_reduce(votes, group=self._world.control, async_op=True), votes
            if self._long_steps:
                return self.collect()
        return stop, save

    def collect(self) -> tuple[bool, bool]:
        """Wait for the vote that is on its way, if there is one."""
        if not self._travelling:
            return False, False
        (work, votes), self._travelling = self._travelling, None
        work.wait()
        stop, save, self._long_steps = map(bool, votes.tolist())
        return stop, save
