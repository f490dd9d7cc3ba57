"""The contract between the loop and users' code: what it trains, and the callbacks that it calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import nn
from torch.utils.data import default_collate

from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.settings import schema


class Run(Protocol):
    """What a callback, or a task's `train_step`, sees of the loop."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The first, if there are several."""

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        """By the names that `Task.optimizer` gave them. A lone one has the empty name."""

    @property
    def step(self) -> int:
        """Steps done, in all epochs."""

    @property
    def epoch(self) -> int:
        """Epochs done."""

    @property
    def rank(self) -> int: ...

    def backward(self, loss: "torch.Tensor | Loss", **options: Any) -> None:
        """In `train_step`, `loss.backward(**options)` outside autocast, and with fp16's loss scale.

        The ranks' gradients are weighted by the `count` of a Loss, and otherwise by their samples.
        """

    def stop(self) -> None:
        """Finish as early stopping does, at the end of this epoch. Any one rank may ask."""

    def save(self, path: str | Path) -> None:
        """Write the whole training state to one file. Every rank must call this; rank 0 writes."""

    def restore(self, path: str | Path) -> None:
        """Go on from a file that `save` wrote. Call it in `on_start`, on every rank."""


class Callback:
    """Override the hooks that you need. They run on every rank.

    A callback with `state_dict` and `load_state_dict` is saved in checkpoints.
    """

    def on_start(self, run: Run) -> None:
        """Before the first step of this process, after any checkpoint has been loaded."""

    def on_step(self, run: Run) -> None:
        """After each optimizer step. The gradients are still there."""

    def on_epoch(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After each epoch has been scored. With `eval_every`, the scores are the latest evaluation's, if any."""

    def on_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After a finished run, with the weights to be saved in the model, and their metrics."""


if TYPE_CHECKING:
    import pyarrow as pa


class Loss(NamedTuple):
    """What `Task.loss` returns when a bare tensor does not say enough."""

    value: torch.Tensor
    """The mean over `count` things."""
    count: int | float | torch.Tensor | None = None  # type: ignore[assignment]
    """How many samples or tokens the mean covers. Default: the samples in the batch."""
    output: Any = None
    """With `target`, what the metrics are given."""
    target: Any = None


class RunningMetric(Protocol):
    """A metric that is fed batch by batch, as those of torchmetrics are."""

    def reset(self) -> None: ...

    def update(self, output: Any, target: Any, /) -> None: ...

    def compute(self) -> Any: ...


Metric = RunningMetric | Callable[[Any, Any], Any]
"""A function is called once, with all outputs and all targets joined along their first axis, on the CPU.
Either kind gives a number, or a mapping of names to numbers."""


WeightSource = str | Path | torch.Tensor | None


class Task:
    """Subclass this, and define `model`, `dataset` and `loss`. The rest is optional.

    The loop calls `prepare`, `defaults`, `datasets` and `model` in that order. A saved model is rebuilt from
    `settings` and `state` alone, so `model` and `predict` must not depend on the other calls.

    Define `train_step(self, run, batch)` to take each step yourself: call `backward`, step `run.optimizers`, and return
    the loss or a dict of losses. `loss` then only scores. This class has no such method, which would hide a mixin's.
    """

    Settings: ClassVar[type[schema.Settings]] = schema.Settings

    settings: Any
    """An instance of `Settings`."""
    state: Any = None
    """What `prepare` returned."""
    channels: Mapping[str, Channel]
    """All of the job's channels. Empty in a saved model."""
    scratch: Path
    """A folder that the processes of one host share, deleted when the job ends."""
    folder: Path | None = None
    """The model folder, when the task has been loaded from one: what `export` wrote is there."""

    def model(self) -> nn.Module:
        """A new model, on the CPU."""
        raise UserError(f"{type(self).__name__} must define model(self), which returns a torch.nn.Module.")

    def dataset(self, channel: Channel) -> Any:
        """Anything with `__len__` and `__getitem__`, such as a list, a torch Dataset or `wellcar.Arrays`."""
        raise UserError(f"{type(self).__name__} must define dataset(self, channel), which returns the samples.")

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor | Loss:
        """The mean loss of a batch, which is already on the model's device. `model.training` is false in scoring."""
        raise UserError(f"{type(self).__name__} must define loss(self, model, batch), which returns the mean loss.")

    def prepare(self, train: Channel) -> Any:
        """Fit whatever the training data decides, and return it as JSON values.

        It runs on one process, and not again on resume. Every process, and the saved model, gets it as `state`.
        """
        return None

    def defaults(self) -> Mapping[str, Any]:
        """Values for settings that the user did not give. They may depend on `state`."""
        return {}

    def datasets(self) -> Mapping[str, Any]:
        """The `train`, `validation` and `test` sets. Override it to hold out part of the training channel.

        On each host one process goes first, so the others find whatever it left in `scratch`.
        """
        names = ("train", "validation", "test")
        return {name: self.dataset(self.channels[name]) for name in names if name in self.channels}

    def collate(self, samples: list[Any]) -> Any:
        """Join samples into a batch: any nest of tensors."""
        return default_collate(samples)

    def metrics(self) -> Mapping[str, Metric]:
        """Scores of `Loss.output` against `Loss.target`, reported as `val_NAME` and `test_NAME`.

        A score named `baseline_NAME` is shown beside NAME, and is not a metric line.
        """
        return {}

    def chart(self, output: Any, target: Any) -> Mapping[str, Any] | None:
        """A picture of the saved model's errors for the report, from what a metric function is given. One of:

        `{"type": "confusion", "labels": [...], "counts": [[...]]}`, with a row for each true label;
        `{"type": "residuals", "actual": [...], "predicted": [...]}`, with a few thousand points at most.
        """
        return None

    def wellcar_weights(self) -> WeightSource | Mapping[str, WeightSource]:
        """Where the starting weights come from. Define it so that no process of a sharded job holds the whole model.

        `model` then gets parameters without values, under every strategy. Return one source, or one for each name of a
        layer or tensor, with "" for the rest. A source is the path of a state dict or of a Hugging Face folder, a
        tensor, or None for the values that `model` makes.
        """
        return None

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer | Mapping[str, torch.optim.Optimizer] | None:
        """An optimizer in place of the one that the settings describe, or several by name for `train_step`.

        The schedule still applies.
        """
        return None

    def callbacks(self) -> Sequence[Callback]:
        return ()

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write further files into the model folder, beside `model.pth`. One process does this."""

    def signature(self) -> tuple[Mapping[str, str], Mapping[str, str]] | None:
        """The columns that `predict` takes, and those that it gives, for the MLflow model.

        Each maps to an MLflow type: `string`, `double`, `long`, `boolean`, `binary` or `any`.
        """
        return None

    def read(self, path: Path) -> "Iterator[pa.Table] | None":
        """The inputs to `predict` in a file or folder, some rows at a time. Default: read it as a table."""
        return None

    def predict(self, model: nn.Module, rows: "pa.Table") -> Mapping[str, Any] | Sequence[Any] | torch.Tensor:
        """One result for each raw input row: a mapping of columns, or just the `prediction` column.

        `model` is in evaluation mode, without gradients, and may be on a GPU.
        """
        raise UserError(f"{type(self).__name__} defines no predict(self, model, rows), so its model cannot predict.")


def build_task(
    kind: type[Task], settings: schema.Settings, channels: Mapping[str, Channel], scratch: Path, state: Any = None
) -> Task:
    task = kind()
    task.settings, task.channels, task.scratch, task.state = settings, channels, scratch, state
    return task
