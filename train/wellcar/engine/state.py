"""Everything that changes as a model trains, and so everything that a checkpoint holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wellcar.engine import randomness
from wellcar.engine.batches.dataset import Batches
from wellcar.engine.best import Best
from wellcar.engine.callbacks import Callback
from wellcar.engine.checkpoint.format import check_version, read_state, write_state
from wellcar.engine.checkpoint.snapshot import Snapshot
from wellcar.engine.meter import Meter
from wellcar.engine.step import Stepper

_LARGE = ("model", "optimizer", "best_weights")


class TrainingState:
    """It is also the `Run` that callbacks see."""

    def __init__(
        self, stepper: Stepper, batches: Batches, meter: Meter, best: Best, callbacks: Sequence[Callback]
    ) -> None:
        self.stepper, self.batches, self.meter, self.best, self.callbacks = stepper, batches, meter, best, callbacks
        self.parallel, self.world = stepper.parallel, stepper.parallel.world
        self.step = 0
        self.scored_at = 0
        """The step after which an epoch's metrics were last taken."""
        self.stop_requested = False

    @property
    def model(self) -> nn.Module:
        return self.parallel.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.stepper.optimizer

    @property
    def epoch(self) -> int:
        return self.batches.epoch

    @property
    def rank(self) -> int:
        return self.world.rank

    def stop(self) -> None:
        self.stop_requested = True

    def save(self, path: str | Path) -> None:
        state = Snapshot(self.world.is_main).take(self.state_dict())
        if self.world.is_main:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            with open(path, "wb") as file:
                write_state({**state, "best_weights": self.best.weights}, file)

    def restore(self, path: str | Path) -> None:
        state = None
        if self.world.is_main:
            with open(path, "rb") as file:
                state = read_state(file)
            check_version(state["format_version"], str(path))
        self.load_state_dict(state)

    def weights(self) -> dict[str, Any]:
        """A whole copy on rank 0's CPU. Every rank must call this."""
        return Snapshot(self.world.is_main).take(self.model.state_dict())

    def parameter_names(self) -> list[str]:
        return [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]

    def check_savable(self) -> None:
        """State that no checkpoint can hold must not show only when the training has been paid for."""
        Snapshot(keep=False).take({name: part.state_dict() for name, part in self._parts().items()})

    def state_dict(self) -> dict[str, Any]:
        """Live tensors, without the best weights. Every rank must call this."""
        self.meter.settle()
        own = {
            "random": randomness.capture(self.world.device),
            "batches": self.batches.state_dict(),
            "statistics": {name: buffer.cpu() for name, buffer in self.parallel.own_statistics().items()},
        }
        return {
            "step": self.step,
            "scored_at": self.scored_at,
            "told_to_stop": self.world.any(self.stop_requested)[0],
            "usual_count": self.stepper.usual_count,
            "task": self.parallel.task.state,
            "model": self.model.state_dict(),
            "outside": self.parallel.outside,
            "optimizer": self.optimizer.state_dict(),
            "ranks": self.world.gather(own),
            **{name: part.state_dict() for name, part in self._parts().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Only rank 0 has the state. Every rank must call this."""
        large = {name: (state or {}).get(name) for name in _LARGE}
        small = self.world.broadcast({name: value for name, value in (state or {}).items() if name not in _LARGE})
        self.step, self.scored_at, self.stop_requested = small["step"], small["scored_at"], small["told_to_stop"]
        self.parallel.load_weights(large["model"])
        for parameter, saved in zip(self.parallel.outside, small.get("outside", ()), strict=False):
            parameter.data.copy_(saved)
        self.parallel.load_optimizer(self.optimizer, large["optimizer"])
        self.best.weights = large["best_weights"]
        for name, part in self._parts().items():
            if name in small:
                part.load_state_dict(small[name])
        if self.stepper.scaler:
            # A checkpoint without it has a loss scale that suits the batch size.
            self.stepper.usual_count = small.get("usual_count", self.parallel.task.settings.batch_size)
        ranks = small["ranks"]
        self.batches.load_state_dict(ranks[self.rank % len(ranks)]["batches"])
        if self.rank < len(ranks):
            for name, buffer in self.parallel.own_statistics().items():
                buffer.copy_(ranks[self.rank].get("statistics", {}).get(name, buffer))
            randomness.restore(ranks[self.rank]["random"], self.world.device)
        else:
            randomness.seed_all(randomness.derive("joined", self.rank, self.step), self.world.device)

    def _parts(self) -> dict[str, Any]:
        stateful = [callback for callback in self.callbacks if hasattr(callback, "state_dict")]
        parts: dict[str, Any] = {f"callback {index} {type(item).__name__}": item for index, item in enumerate(stateful)}
        if self.stepper.scaler:
            parts["scaler"] = self.stepper.scaler
        return {"meter": self.meter, "best": self.best, **parts}
