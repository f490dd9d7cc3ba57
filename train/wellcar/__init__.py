"""One PyTorch training job, unchanged, on SageMaker, AzureML and local Docker.

The names here are the whole public API. Each loads on first use, so that `import wellcar` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wellcar.base.console import metric_definitions as metric_definitions
    from wellcar.base.errors import UserError as UserError
    from wellcar.data.shards.dataset import Shards as Shards
    from wellcar.engine.batches.arrays import Arrays as Arrays
    from wellcar.engine.task import Callback as Callback
    from wellcar.engine.task import Loss as Loss
    from wellcar.engine.task import Run as Run
    from wellcar.engine.task import Task as Task
    from wellcar.job.channel import Channel as Channel
    from wellcar.library.resumable import resumable as resumable
    from wellcar.library.trainer import Trainer as Trainer
    from wellcar.model.loading import load as load
    from wellcar.settings.schema import Settings as Settings
    from wellcar.tracking.tracker import Point as Point
    from wellcar.tracking.tracker import RunInfo as RunInfo
    from wellcar.tracking.tracker import Tracker as Tracker
    from wellcar.tracking.user_log import log as log
    from wellcar.tracking.user_log import tracked_run as tracked_run
    from wellcar.tuning.callbacks import RayTuneCheckpoint as RayTuneCheckpoint
    from wellcar.tuning.callbacks import RayTuneReport as RayTuneReport

__version__ = "0.1.0"
_HOMES = {
    "Arrays": "engine.batches.arrays",
    "Callback": "engine.task",
    "Channel": "job.channel",
    "Loss": "engine.task",
    "Point": "tracking.tracker",
    "RayTuneCheckpoint": "tuning.callbacks",
    "RayTuneReport": "tuning.callbacks",
    "Run": "engine.task",
    "RunInfo": "tracking.tracker",
    "Settings": "settings.schema",
    "Shards": "data.shards.dataset",
    "Task": "engine.task",
    "Tracker": "tracking.tracker",
    "Trainer": "library.trainer",
    "UserError": "base.errors",
    "load": "model.loading",
    "log": "tracking.user_log",
    "metric_definitions": "base.console",
    "resumable": "library.resumable",
    "tracked_run": "tracking.user_log",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wellcar' has no attribute {name!r}")
    return getattr(importlib.import_module(f"wellcar.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
