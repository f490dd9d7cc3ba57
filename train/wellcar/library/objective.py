"""A network and a loss function as a Task."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from wellcar.base.errors import UserError
from wellcar.engine.batches.loader import LoaderBatches
from wellcar.engine.distributed.world import World
from wellcar.engine.task import Callback, Loss, Metric, Task
from wellcar.library.calls import Caller
from wellcar.library.weighing import Piece, Weigher


class NetworkTask(Task):
    def __init__(
        self,
        network: nn.Module,
        loss_func: Callable[..., Any] | None,
        metrics: Metric | Mapping[str, Metric] | Iterable[Metric],
    ) -> None:
        if not (loss_func is None or callable(loss_func)):
            raise UserError(
                f"loss_func must be a function, or None for a network that returns its loss: {loss_func!r}."
            )
        self.loss_func = loss_func
        self._caller, self._metrics = Caller(network, loss_func), _named(metrics)
        self._callbacks: list[Callback] = [_LossState(loss_func)] if isinstance(loss_func, nn.Module) else []

    def take_from(self, batches: LoaderBatches, world: World, trains: bool) -> None:
        """`loss` takes only batches that have come this way."""
        weigher = Weigher(self._caller, batches.rows, world, self.settings.micro_batch_size, trains)
        batches.finish = weigher.pieces
        if trains and (self.settings.micro_batch_size or world.size > 1):
            self._callbacks.append(_Joining(weigher))

    def metrics(self) -> Mapping[str, Metric]:
        return self._metrics

    def callbacks(self) -> list[Callback]:
        return self._callbacks

    def loss(self, model: nn.Module, batch: Piece) -> Loss:
        return batch.weigher.loss(model, batch)


class _LossState(Callback):
    """A loss can have parameters of its own, which are no part of the model but are part of a checkpoint."""

    def __init__(self, loss: nn.Module) -> None:
        self.state_dict, self.load_state_dict = loss.state_dict, loss.load_state_dict


class _Joining(Callback):
    """The two ways to take a loss round differently, so a resumed job keeps the one that it had."""

    def __init__(self, weigher: Weigher) -> None:
        self._weigher = weigher

    def state_dict(self) -> dict[str, Any]:
        return {"joins": self._weigher.joins, "counted": self._weigher.counted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weigher.joins, self._weigher.counted = state["joins"], state["counted"]


def _named(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    named: dict[str, Metric] = {}
    for metric in [metrics] if callable(metrics) or hasattr(metrics, "compute") else metrics:
        name = str(getattr(metric, "__name__", type(metric).__name__)).lower()
        if name in named or not name.isidentifier() or not (callable(metric) or hasattr(metric, "compute")):
            raise UserError(
                f"Each metric must be a function or a metric object with a name of its own, and {metric!r} is not. "
                'Pass a dict, as in metrics={"accuracy": function}.'
            )
        named[name] = metric
    return named
