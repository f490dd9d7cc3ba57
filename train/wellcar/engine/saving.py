"""When the loop saves a checkpoint."""

import time

from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.engine.every import Every
from wellcar.engine.reporter import Reporter
from wellcar.engine.state import TrainingState
from wellcar.settings.interval import steps_and_seconds


class Saving:
    def __init__(self, state: TrainingState, interval: str, reporter: Reporter, heartbeat: Heartbeat) -> None:
        self._state, self._reporter, self._heartbeat = state, reporter, heartbeat
        self._every = Every(*steps_and_seconds(interval)) if state.checkpointer.checkpoints else None

    def by_time(self, now: float) -> bool:
        """Only rank 0 says yes, so the ranks must vote on this."""
        state = self._state
        return bool(self._every and not state.checkpointer.busy() and state.world.is_main and self._every.by_time(now))

    def by_step(self) -> bool:
        return bool(self._every and self._every.by_step(self._state.step))

    def save(self, wait: bool) -> None:
        """Every rank must call this. The last save, at a stop or the end, is the one that is waited for."""
        state, began = self._state, time.monotonic()
        # In this order, since a collective that hangs shows when its step's loss is read, and saving is allowed time.
        self._reporter.points(state.meter.flush())
        self._heartbeat.beat(Phase.SAVING)
        if self._every:
            state.checkpoint()
            self._every.restart()
            if wait:
                state.checkpointer.wait()
                if state.world.is_main:
                    self._heartbeat.mark_saved()
                where = {"step": state.step, "epoch": state.epoch + 1}
                self._reporter.note("saved", **where, seconds=state.meter.seconds, waited=time.monotonic() - began)
            state.meter.seconds["checkpoint"] += time.monotonic() - began
