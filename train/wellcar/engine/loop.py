"""The one step loop. The command, the dry run, a trial and the library Trainer all drive it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from wellcar.base import console
from wellcar.base.errors import Diverged, UserError
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.engine.batches.dataset import Batches, RankBatch
from wellcar.engine.batches.loader import generators_kept
from wellcar.engine.best import check_monitor
from wellcar.engine.checkpoint.left_out import LeftOut
from wellcar.engine.device import is_out_of_memory
from wellcar.engine.distributed.drift import Drift, explain_stray_pass
from wellcar.engine.distributed.world import Votes
from wellcar.engine.divergence import Rewinder
from wellcar.engine.evaluate import Scores, evaluate, finite
from wellcar.engine.reporter import Reporter
from wellcar.engine.saving import Saving
from wellcar.engine.schedule import Schedule
from wellcar.engine.state import TrainingState
from wellcar.engine.step import Taken
from wellcar.engine.stop import Stopped, StopRequest

# After this many steps of a process the ranks compare their weights, and later at each save and each epoch's end.
_EARLY_CHECKS = (3, 50)


def describe_epochs(done: int) -> str:
    return f"after {done} epoch{'s' * (done > 1)}" if done else "in the first epoch"


@dataclass(frozen=True)
class Length:
    epochs: int | None
    max_steps: int | None
    steps_per_epoch: int | None

    @property
    def total_steps(self) -> int | None:
        by_epochs = self.epochs and self.steps_per_epoch and self.epochs * self.steps_per_epoch
        return min(filter(None, (by_epochs, self.max_steps)), default=None)

    @property
    def total_epochs(self) -> int | None:
        total = self.total_steps
        return -(-total // self.steps_per_epoch) if total and self.steps_per_epoch else self.epochs

    def reached(self, epoch: int, step: int) -> bool:
        return epoch == self.epochs or step == self.max_steps

    def check_not_passed(self, epoch: int, position: int, step: int) -> None:
        """A longer run's weights would not be what was asked for."""
        if (self.epochs and epoch + bool(position) > self.epochs) or (self.max_steps and step > self.max_steps):
            raise UserError(
                f"This job's checkpoint is at step {step}, {describe_epochs(epoch)}, which is more than was asked for. "
                "Ask for at least that much, give another output or checkpoint folder, or start over with --fresh."
            )


@dataclass(kw_only=True)
class Loop:
    state: TrainingState
    length: Length
    schedule: Schedule
    validation: Batches | None
    eval_every: int | None
    eval_on_start: bool
    saving: Saving
    reporter: Reporter
    heartbeat: Heartbeat
    stop: StopRequest
    votes: Votes
    drift: Drift
    left_out: LeftOut | None
    rewinder: Rewinder | None
    paused: float = 0
    """Seconds of this step that were not spent on training, and do not count towards its speed."""
    on_judged: Callable[[int, Mapping[str, float]], None] | None = None
    """Hears the metrics that competed for the best, with the number of their epoch or evaluation."""
    _warm: bool = False
    _steps_taken: int = 0
    _unsaved: bool = False
    _batches: Iterator[RankBatch] | None = None

    def run(self) -> None:
        """Train to the end. If asked to stop, save and raise Stopped. Diverged is raised on all ranks together."""
        with self.rewinder.start_kept() if self.rewinder else contextlib.nullcontext():
            while True:
                try:
                    return self._train()
                except Diverged as fault:
                    self.votes.collect()
                    self.reporter.points(self.state.meter.abandon())
                    if not (self.rewinder and fault.step):
                        raise
                    self.rewinder.rewind(fault)

    def _train(self) -> None:
        try:
            while not self.finished():
                if self._evaluation_due():
                    self._heed(*self.votes.collect())
                    self._evaluate_step()
                elif self._cut_short() or not self.step():
                    self._heed(*self.votes.collect())
                    self._end_epoch()
        except Stopped:
            self._save(wait=True)
            raise
        finally:
            self._batches = None
            self.reporter.progress.hide()
        if self._unsaved:
            self._save(wait=True)

    def step(self) -> bool:
        """Train on the next batch, then report, save or stop if that is due. False if the epoch has no batch left."""
        state, clock = self.state, time.monotonic
        if self._batches is None:
            self._batches = iter(state.batches)
        began = clock()
        self.heartbeat.beat(Phase.LOADING_A_BATCH)
        state.stepper.pace.loading()
        batch = next(self._batches, None)
        # The first step may compile for many minutes.
        self.heartbeat.beat(Phase.TRAINING if self._warm else Phase.FIRST_STEP)
        loaded = clock()
        if batch is None or not self._train_on(batch):
            self._batches = None
            return batch is not None
        diverged = False
        if state.meter.due(loaded):
            try:
                self._flush()
            except Diverged:
                diverged = True  # Ranks read their losses at different times, so they vote to stop.
        now = clock()
        state.meter.seconds["data"] += loaded - began
        state.meter.seconds["compute"] += now - loaded - self.paused
        self.paused = 0
        stop, save = self.votes.cast(diverged or self.stop.signal > 0, self.saving.by_time(now))
        self._heed(stop, save or self.saving.by_step())
        return True

    def finished(self) -> bool:
        return self.trained() and not self._evaluation_due()

    def trained(self) -> bool:
        """Whether the last step has been taken, and its epoch reported."""
        state = self.state
        over = state.stop_requested or state.best.exhausted or self.length.reached(state.epoch, state.step)
        return over and state.scored_at == state.step and (state.batches.position == 0 or self._cut_short())

    @property
    def judges_evaluations(self) -> bool:
        """Whether evaluations, and not epochs, pick the best weights and count towards `patience`."""
        return bool(self.eval_every) and self.state.best.by_validation

    @property
    def unit(self) -> str:
        return "evaluation" if self.judges_evaluations else "epoch"

    def _cut_short(self) -> bool:
        """Whether training ends at this step, even if its epoch has batches left."""
        state = self.state
        return state.step == self.length.max_steps or (self.judges_evaluations and state.best.exhausted)

    def _evaluation_due(self) -> bool:
        step = self.state.step
        if step == 0:
            return self.eval_on_start and self.state.evaluated_at is None
        if not self.eval_every or self.state.evaluated_at == step:
            return False
        return step % self.eval_every == 0 or self.trained()

    def _heed(self, stop: bool, save: bool) -> None:
        if stop:
            self.state.meter.settle()  # This raises if the vote was for a loss that is not finite.
            raise Stopped
        if save:
            self._save(wait=False)

    def _save(self, wait: bool) -> None:
        self.state.check_sound()
        self._check_strays()
        self.saving.save(wait=wait)

    def _train_on(self, batch: RankBatch) -> bool:
        """False if the batch did not fit in memory, and is to be taken again in smaller micro-batches."""
        state = self.state
        if state.skipped and any(first <= state.step + 1 <= last for first, last in state.skipped):
            self._advance()
            return True
        self.schedule.apply(state.step)
        try:
            taken = self._take(batch)
        except RuntimeError as error:
            explain_stray_pass(error)
            if not (is_out_of_memory(error) and state.stepper.can_retry and (size := state.batches.shrink())):
                raise
            what = "each batch is taken" if state.world.size == 1 else f"rank {state.rank} takes its share"
            console.say(f"Out of memory at step {state.step + 1}. From here {what} in pieces of {size}.", any_rank=True)
            return False
        for slow in state.stepper.pace.stepped():
            self.reporter.note("slow_rank", step=state.step + 1, **slow)
        self._advance()
        state.stepped()
        readings = state.stepper.readings
        state.meter.add(state.step, taken.loss, taken.covers, batch.samples, batch.tokens, readings, taken.named)
        self.schedule.release()
        self._warm = True
        if state.callbacks:
            with self.drift.watching():
                for callback in state.callbacks:
                    callback.on_step(state)
        self._steps_taken += 1
        if self._steps_taken in _EARLY_CHECKS:
            self._check_strays()
        return True

    def _take(self, batch: RankBatch) -> Taken:
        state = self.state
        if not state.stepper.is_own:
            return state.stepper.take(state, batch)
        with self.drift.watching():
            return state.stepper.take(state, batch)

    def _check_strays(self) -> None:
        """Look for weights that are trained out of sight of the other ranks, or of checkpoints."""
        self.drift.check(self.state.step, self.state.callbacks)
        if self.left_out:
            self.left_out.check()

    def _advance(self) -> None:
        self.state.batches.position += 1
        self.state.step = self.heartbeat.step = self.state.step + 1
        self._unsaved = True

    def _end_epoch(self) -> None:
        state, epoch = self.state, self.state.epoch + 1
        if not state.batches.position:
            raise UserError(f"The loader gave no batch in epoch {epoch}. It is empty, or can be read only once.")
        if state.scored_at == state.step and not self._cut_short():
            # A stream's last batch came just at max_steps, which has since been raised. The epoch has been reported.
            self._next_epoch()
            return
        if self.eval_every and state.evaluated_at != state.step and self.length.reached(epoch, state.step):
            self._evaluate_step()
        metrics = self._report_epoch(epoch)
        # An epoch that max_steps cut short stays open, so that a higher limit goes on from the same batch.
        if not self._cut_short() or state.batches.position == state.batches.steps:
            self._next_epoch()
        with self.drift.watching():
            for callback in state.callbacks:
                callback.on_epoch(state, metrics)
        (state.stop_requested,) = state.world.any(state.stop_requested)
        if self.on_judged and not self.judges_evaluations:
            self.on_judged(epoch, metrics)

    def _next_epoch(self) -> None:
        self.state.batches.next_epoch()
        self.state.meter.reset()

    def _report_epoch(self, epoch: int) -> dict[str, float]:
        """Returns the finite metrics. With `eval_every`, the scores among them are the latest evaluation's."""
        state = self.state
        self._drain()
        self._check_strays()
        scores = self._validate() if self.validation and not self.eval_every else {}
        self.heartbeat.beat(Phase.ENDING_AN_EPOCH)
        metrics = state.world.broadcast({**state.meter.epoch_metrics(), **self._peak_memory(), **scores})
        of_these_weights = metrics | state.scores if state.evaluated_at == state.step else metrics
        if not self.judges_evaluations:
            self._judge(epoch, of_these_weights)
        self.reporter.epoch(epoch, state.step, metrics, state.meter.seconds)
        state.scored_at, self._warm, self._unsaved = state.step, True, True
        return finite(metrics | state.scores if self.eval_every else metrics)

    def _evaluate_step(self) -> None:
        """An evaluation that `eval_every` or `eval_on_start` asks for. Training goes on as if there had been none."""
        state, best = self.state, self.state.best
        epoch = max(1, state.epoch + bool(state.batches.position))
        self._drain()
        with generators_kept(state.batches, self.validation):
            scores = self._validate()
        if best.by_validation:
            so_far = {**state.meter.epoch_metrics(), **self._peak_memory()} if state.batches.position else {}
            self._judge(epoch, state.world.broadcast(so_far) | scores)
        elif best.step == state.step:
            best.metrics |= finite(scores)
        number = -(-state.step // (self.eval_every or 1))
        self.reporter.evaluation(epoch, state.step, number, scores)
        state.evaluated_at, state.scores, self._unsaved = state.step, finite(scores), True
        if self.on_judged and best.by_validation:
            self.on_judged(number, state.scores)

    def _drain(self) -> None:
        """A GPU may still be many steps behind."""
        began = time.monotonic()
        self._flush()
        self.state.meter.seconds["compute"] += time.monotonic() - began

    def _validate(self) -> dict[str, float]:
        assert self.validation
        state, began = self.state, time.monotonic()
        scores = self.evaluate(self.validation, "val").values
        if not math.isfinite(scores["val_loss"]):
            raise Diverged(f"The validation loss is {scores['val_loss']} at step {state.step}.", state.step + 1)
        state.meter.seconds["evaluation"] += time.monotonic() - began
        return scores

    def _judge(self, epoch: int, metrics: Mapping[str, float]) -> None:
        """Keep the weights if they are the best so far."""
        state = self.state
        if state.best.monitor:
            check_monitor(state.best.monitor, metrics)
            state.check_sound()
        if state.best.consider(epoch, state.step, finite(metrics)):
            state.keep_as_best()

    def evaluate(self, batches: Batches, prefix: str) -> Scores:
        """Raises Stopped if asked to stop. Scoring changes nothing, so a resumed job does it again."""
        # The first batch may compile again, now for evaluation mode.
        self.heartbeat.beat(Phase.ENDING_AN_EPOCH)
        with self.state.scored_weights():
            return evaluate(self.state.parallel, batches, prefix, self.heartbeat, lambda: self.stop.signal > 0)

    def _peak_memory(self) -> dict[str, float]:
        world = self.state.world
        if world.device.type != "cuda":
            return {}
        return {"peak_gpu_memory_mb": max(world.everyones(torch.cuda.max_memory_allocated(world.device))) / 2**20}

    def _flush(self) -> None:
        state = self.state
        self.reporter.steps(state.meter, state.epoch + 1, state.step)
