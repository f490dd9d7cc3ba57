"""Ranks agree on when to stop and when to save, without a step that waits for the answer."""

import time

import torch
import torch.distributed as dist

from wellcar.engine.world import World

# Beside a step this long, waiting for a vote costs nothing, and one more step could cost a stop its time.
_LONG_STEP_SECONDS = 1.0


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
