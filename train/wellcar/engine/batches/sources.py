"""Choose how a task's dataset becomes batches."""

from collections.abc import Callable, Iterable
from typing import Any

from wellcar.engine.batches.dataset import DatasetBatches, is_indexed
from wellcar.engine.batches.iterable import IterableBatches
from wellcar.engine.batches.shards import ShardBatches, ShardSet
from wellcar.engine.batches.stream import StreamBatches
from wellcar.engine.distributed.world import World
from wellcar.settings.schema import Settings

TaskBatches = DatasetBatches | StreamBatches


def batches_for(
    name: str, dataset: Any, collate: Callable[[list[Any]], Any], settings: Settings, world: World
) -> TaskBatches:
    """Every rank must call this. A stream's `steps` and `samples` are None."""
    # By its class, since a dataset with `__getattr__` may seem to have any method.
    if issubclass(type(dataset), ShardSet):
        return ShardBatches(name, dataset, collate, settings, world)
    if isinstance(dataset, Iterable) and not is_indexed(dataset):
        return IterableBatches(name, dataset, collate, settings, world)
    return DatasetBatches(name, dataset, collate, settings, world)
