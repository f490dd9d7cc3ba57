"""Score a model on a set of samples. Each sample counts once, however they are dealt to ranks."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from wellcar.engine import randomness
from wellcar.engine.batches import Batches, DatasetBatches
from wellcar.engine.device import autocast, choose_precision, is_out_of_memory
from wellcar.engine.nests import concatenate, map_tensors
from wellcar.engine.parallel import Parallel
from wellcar.engine.step import weigh
from wellcar.engine.task import Task
from wellcar.engine.world import World
from wellcar.job.errors import UserError


class Scores(NamedTuple):
    values: dict[str, float]
    """The same on every rank. A score that is not defined for this data is NaN."""
    chart: Mapping[str, Any] | None


def score(parallel: Parallel, batches: Batches, prefix: str, tick: Callable[[bool], None]) -> Scores:
    """`tick` is called after each batch, and with True once all are in and only the metrics' own work is left."""
    while True:
        try:
            with randomness.aside(parallel.task.settings.seed, parallel.world.device), parallel.scoring():
                return _score(parallel, batches, prefix, tick)
        except RuntimeError as error:
            if not (is_out_of_memory(error) and parallel.world.size == 1 and batches.shrink()):
                raise


def score_dataset(task: Task, model: nn.Module, dataset: Any, device: torch.device, prefix: str) -> dict[str, float]:
    """The finite scores of a saved model, on one process, under names such as `PREFIX_loss`."""
    world, prefix = World(device), prefix.rstrip("_")
    batches = DatasetBatches(prefix, dataset, task.collate, task.settings, world)
    return finite(score(Parallel(task, model, world), batches, prefix, lambda _: None).values)


def finite(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}


def has_chart(task: Task) -> bool:
    return type(task).chart is not Task.chart


def _score(parallel: Parallel, batches: Batches, prefix: str, tick: Callable[[bool], None]) -> Scores:
    task, world = parallel.task, parallel.world
    precision = choose_precision(task.settings.precision, world.device)
    metrics = _Metrics(task)
    sums, share = torch.zeros(2, dtype=torch.float64), None
    for share in batches:
        results = []
        for piece in share.pieces:
            with autocast(precision, world.device):
                loss = parallel.loss(piece.batch, training=False)
            sums += torch.stack(weigh(loss, piece)).cpu()
            if piece.size and metrics.wanted:
                results.append(map_tensors((loss.output, loss.target), _for_metrics))
        for gathered in world.gather(results) if metrics.wanted else ():
            for output, target in gathered:
                metrics.update(output, target)
        tick(False)
    if share is None:
        raise UserError("The loader that is scored gave no batch. It is empty, or can be read only once.")
    tick(True)
    values: dict[str, float] = {}
    chart = None
    if every_sum := world.gather(sums):
        total, count = torch.stack(every_sum).sum(0).tolist()
        values, chart = metrics.compute()
        values = {"loss": total / count if count else math.nan, **values}
    return Scores({f"{prefix}_{name}": value for name, value in world.broadcast(values).items()}, chart)


def _for_metrics(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.cpu()


class _Metrics:
    """Only rank 0's is fed."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._metrics: dict[str, Any] = dict(task.metrics())
        self._running = [metric for metric in self._metrics.values() if hasattr(metric, "update")]
        self._charted = has_chart(task)
        self._keeps = self._charted or len(self._running) < len(self._metrics)
        self._kept: list[tuple[Any, Any]] = []
        self.wanted = bool(self._metrics) or self._charted
        for metric in self._running:
            if isinstance(metric, nn.Module):
                # A torchmetrics object would wait in compute() for ranks that never call it.
                for part in metric.cpu().modules():
                    vars(part).update(sync_on_compute=False, _to_sync=False)
            metric.reset()

    def update(self, output: Any, target: Any) -> None:
        if output is None:
            raise UserError(
                f"{type(self._task).__name__} has metrics, so its loss must return what they score: "
                "wellcar.Loss(value, output=..., target=...)."
            )
        for metric in self._running:
            metric.update(output, target)
        if self._keeps:
            self._kept.append((output, target))

    def compute(self) -> tuple[dict[str, float], Mapping[str, Any] | None]:
        try:
            joined = [concatenate(parts) for parts in zip(*self._kept, strict=True)]
        except RuntimeError as error:
            raise UserError(
                f"Outputs of different shapes cannot be joined for a metric function ({error}). "
                "Flatten them in loss(), or use an object with reset, update and compute."
            ) from None
        values = {}
        for name, metric in self._metrics.items():
            result = metric.compute() if hasattr(metric, "update") else metric(*joined)
            for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
                try:
                    values[key] = (
                        math.nan if value is None else torch.as_tensor(value, dtype=torch.float64).mean().item()
                    )
                except (TypeError, ValueError, RuntimeError):
                    raise UserError(f"Metric {key} must give a number, not a {type(value).__name__}.") from None
        return values, self._task.chart(*joined) if self._charted else None
