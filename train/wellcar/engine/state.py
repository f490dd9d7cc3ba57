"""Everything that changes as a model trains, and so everything that a checkpoint holds."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from wellcar.base import console
from wellcar.base.errors import Diverged
from wellcar.engine import randomness
from wellcar.engine.average import Average
from wellcar.engine.batches.dataset import Batches
from wellcar.engine.best import Best
from wellcar.engine.checkpoint.changes import Changes
from wellcar.engine.checkpoint.checkpointer import Checkpointer, Kind, Part, check_finite
from wellcar.engine.checkpoint.checkpoints import Checkpoint, Checkpoints
from wellcar.engine.checkpoint.dealing import Dealer
from wellcar.engine.checkpoint.optimizer_states import OptimizerStates, forget_first_rates
from wellcar.engine.checkpoint.shard import own_part
from wellcar.engine.checkpoint.single_file import read_state, write_state
from wellcar.engine.checkpoint.weights import BEST, FROZEN, Weights
from wellcar.engine.distributed.gathering import whole_weights
from wellcar.engine.meter import Meter
from wellcar.engine.optimizers import param_groups
from wellcar.engine.schedule import Schedule
from wellcar.engine.step import Stepper
from wellcar.engine.task import Callback, Loss
from wellcar.journal.writer import Journal
from wellcar.storage.checkpoint_files import check_version


class TrainingState:
    """It is also the `Run` that callbacks see."""

    def __init__(
        self,
        *,
        stepper: Stepper,
        batches: Batches,
        meter: Meter,
        best: Best,
        callbacks: Sequence[Callback],
        checkpoints: Checkpoints | None,
        journal: Journal | None,
        schedule: Schedule,
    ) -> None:
        self._schedule = schedule
        self.stepper, self.batches, self.meter, self.best, self.callbacks = stepper, batches, meter, best, callbacks
        self.parallel, self.world = stepper.parallel, stepper.parallel.world
        self.rank = self.world.rank
        self.optimizers = MappingProxyType(dict(stepper.optimizers))
        self._optimizer_states = OptimizerStates(self.parallel, self.optimizers, schedule)
        self._by_user = stepper.is_own or any(not type(one).__module__.startswith("wellcar.") for one in callbacks)
        self._changes = Changes(self.model, self.optimizers, self._optimizer_states.groups.parameters, self._by_user)
        if stepper.is_own:
            schedule.follow_own_steps()
        self._weights = Weights(self.parallel)
        decay = self.parallel.task.settings.wellcar_ema_decay
        self._average = Average(self.model, decay) if decay else None
        self.step = 0
        self.scored_at = 0
        """The step after which an epoch's metrics were last taken."""
        self.evaluated_at: int | None = None
        """The step of the last evaluation that `eval_every` or `eval_on_start` asked for."""
        self.scores: dict[str, float] = {}
        """What that evaluation found."""
        self.skipped: list[list[int]] = []
        """The first and last of each run of steps that a rewind has left out."""
        self.rewinds = 0
        self.stop_requested = False
        self.defaults: Mapping[str, Any] = {}
        """The values of the settings that were not given. They are read before there is a state to load them into."""
        self.checkpointer = Checkpointer(self._parts(), self.world, checkpoints, journal, self._weights.writers)

    @property
    def model(self) -> torch.nn.Module:
        return self.parallel.model

    @model.setter
    def model(self, _: object) -> None:
        console.warn("run.model cannot be replaced, and training goes on with the first. Change it in place.")

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.stepper.optimizer

    @optimizer.setter
    def optimizer(self, _: object) -> None:
        console.warn("run.optimizer cannot be replaced, and training goes on with the first. Change its param_groups.")

    @property
    def epoch(self) -> int:
        return self.batches.epoch

    def start(self) -> None:
        """Before this process's first step, and after any checkpoint has been loaded."""
        with self._changes.starting(), self._optimizer_states.starting(self._changes.resumed_schedulers):
            for callback in self.callbacks:
                callback.on_start(self)
            schedulers = self._changes.find_schedulers()
        has_tensors = any(isinstance(group["lr"], torch.Tensor) for group in param_groups(self.optimizers))
        if schedulers or (self._by_user and has_tensors):
            self._schedule.expect_changes()
        if self._average:
            self._average.begin()

    def backward(self, loss: torch.Tensor | Loss, **options: Any) -> None:
        self.stepper.backward_from(loss, **options)

    def stop(self) -> None:
        self.stop_requested = True

    def save(self, path: str | Path) -> None:
        state = self.checkpointer.state_dict(whole=True)
        state["model"], state[BEST] = self._weights.whole(state["model"], self.best.weights)
        state.pop("rebuilt", None)
        if self.world.is_main:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with open(path, "wb") as file:
                write_state(state, file)

    def restore(self, path: str | Path) -> None:
        state = Checkpoint()
        if self.world.is_main:
            with open(path, "rb") as file:
                state |= read_state(file)
            check_version(state["format_version"], str(path))
            forget_first_rates(state)
        self.load_state_dict(state)

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Only rank 0 has the state. Every rank must call this."""
        checkpoint = state if isinstance(state, Checkpoint) else Checkpoint(state or {})
        # A checkpoint without `usual_count` has a loss scale that suits the batch size.
        checkpoint.setdefault("usual_count", self.parallel.task.settings.batch_size)
        dealer = Dealer(self.world, checkpoint.files)
        try:
            self.best.weights = self._weights.load_checkpoint(checkpoint, dealer)
        except RuntimeError as error:
            if "loading state_dict" in str(error):
                self._changes.check_shapes(self.world.broadcast(checkpoint.get("ranks", [{}])[0].get("changes")))
            raise
        if self._average:
            self._average.load(checkpoint.get("average"), dealer)
        self._optimizer_states.load(checkpoint, dealer)
        self.checkpointer.load_state_dict(checkpoint)

    def load_weights_of(self, checkpoint: Checkpoint) -> None:
        """Give the model those that one of this run's checkpoints would be saved with."""
        dealer = Dealer(self.world, checkpoint.files)
        self._weights.load(checkpoint.get("model"), dealer)
        if self._average:
            self._average.load(checkpoint.get("average"), dealer)
            self._average.put_in_model()

    def stepped(self) -> None:
        """After each step that was not skipped, and before the callbacks."""
        if self._average:
            self._average.update()
        if self.stepper.is_own:
            self._schedule.hold()  # For the meter, which logs the rates.

    def scored_weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model holds the weights that are evaluated."""
        return self._average.swapped_in() if self._average else contextlib.nullcontext()

    def load_last(self) -> None:
        """When training is over and no best weights were kept, give the model those that are to be saved."""
        if self._average:
            self._average.put_in_model()

    def load_best(self) -> None:
        self._weights.load(self.best.weights)
        if self._average:
            self._average.leave_model_alone()

    def checkpoint(self) -> None:
        """Start to write one. Weights that are not finite are never saved."""
        names, step = self.parameter_names(), self.step
        self.checkpointer.save(step, lambda state: check_finite(state["model"], names, step))

    def weights(self) -> dict[str, Any]:
        """A whole copy of those that are evaluated, on rank 0's CPU. Every rank must call this."""
        with self.scored_weights():
            return whole_weights(self.parallel)

    def keep_as_best(self) -> None:
        with self.scored_weights():
            self.best.weights = self._weights.copy_as_best()

    def parameter_names(self) -> list[str]:
        return [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]

    def check_sound(self) -> None:
        """Raises Diverged on every rank if a loss or a weight is not finite. This waits for the device."""
        self.meter.settle()
        trained = {name: own_part(value) for name, value in self.model.named_parameters() if _is_trained(value)}
        # A sum needs no memory. It can overflow, so a second look decides.
        sums = [tensor.sum().isfinite().to(self.world.device) for tensor in trained.values()]
        doubtful = bool(sums) and not torch.stack(sums).all()
        faulty = [name for name, tensor in trained.items() if not tensor.isfinite().all()] if doubtful else []
        if self.world.any(bool(faulty))[0]:
            name = next(filter(None, self.world.everyones(faulty)))[0]
            raise Diverged(f"The weights in {name} are NaN or infinite at step {self.step}.", self.step + 1)

    def _parts(self) -> dict[str, Part]:
        """In the order in which they are loaded. Their names are the keys of a checkpoint."""
        parallel, stepper, world = self.parallel, self.stepper, self.world
        parts = {
            "meter": Part.of(Kind.REPLICATED, self.meter),
            "step": Part.attribute(Kind.REPLICATED, self, "step"),
            "scored_at": Part.attribute(Kind.REPLICATED, self, "scored_at"),
            "evaluated_at": Part.attribute(Kind.REPLICATED, self, "evaluated_at"),
            "scores": Part.attribute(Kind.REPLICATED, self, "scores"),
            "skipped": Part.attribute(Kind.REPLICATED, self, "skipped"),
            "rewinds": Part.attribute(Kind.REPLICATED, self, "rewinds"),
            "told_to_stop": Part(
                Kind.REPLICATED, lambda: world.any(self.stop_requested)[0], partial(setattr, self, "stop_requested")
            ),
            "task": Part(Kind.REPLICATED, lambda: parallel.task.state, _read_earlier),
            "defaults": Part(Kind.REPLICATED, lambda: self.defaults, _read_earlier),
            "model": Part(Kind.SHARDED, self._weights.changing, _read_earlier),
            "rebuilt": Part(Kind.REPLICATED, self._weights.rebuilt, _read_earlier),
            FROZEN: Part(Kind.CONSTANT, lambda: self._weights.frozen, _read_earlier),
            "best": Part.of(Kind.REPLICATED, self.best),
            BEST: Part(Kind.CONSTANT, lambda: self.best.weights, _read_earlier),
        }
        for name, state_dict in self._optimizer_states.sharded_parts().items():
            parts[name] = Part(Kind.SHARDED, state_dict, _read_earlier)
        for name, state_dict in self._optimizer_states.replicated_parts().items():
            parts[name] = Part(Kind.REPLICATED, state_dict, _read_earlier)
        if self._average:
            parts["average"] = Part(Kind.SHARDED, self._average.state_dict, _read_earlier)
        if stepper.scaler:
            parts["scaler"] = Part.of(Kind.REPLICATED, stepper.scaler)
            parts["usual_count"] = Part.attribute(Kind.REPLICATED, stepper, "usual_count")
        parts |= {name: Part.of(Kind.REPLICATED, item) for name, item in stepper.kept.items()}
        for index, callback in enumerate(item for item in self.callbacks if hasattr(item, "state_dict")):
            parts[f"callback {index} {type(callback).__name__}"] = Part.of(Kind.UNKNOWN, callback)
        return parts | {
            "changes": Part.of(Kind.PER_RANK, self._changes),
            "batches": Part.of(Kind.PER_RANK, self.batches),
            "statistics": Part(Kind.PER_RANK, parallel.statistics, parallel.load_statistics),
            "random": Part(
                Kind.PER_RANK,
                partial(randomness.capture, world.device),
                partial(randomness.restore, device=world.device),
                join=lambda: randomness.seed_all(randomness.derive("joined", world.rank, self.step), world.device),
            ),
        }


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter)


def _read_earlier(_: object) -> None:
    """The part has been read already: the model was built from it, or its tensors have been dealt out."""
