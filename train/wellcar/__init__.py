"""One PyTorch training job, unchanged, on SageMaker, AzureML and local Docker.

The names here are the whole public API. Each loads on first use, so that `import wellcar` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wellcar.base.console import metric_definitions
    from wellcar.base.errors import UserError
    from wellcar.engine.batches.arrays import Arrays
    from wellcar.engine.callbacks import Callback, Run
    from wellcar.engine.task import Loss, Task
    from wellcar.job.channel import Channel
    from wellcar.library.trainer import Trainer
    from wellcar.model.loading import load
    from wellcar.settings.schema import Settings
    from wellcar.tracking.tracker import Point, RunInfo, Tracker
    from wellcar.tracking.user_log import log, tracked_run
    from wellcar.tuning.callbacks import RayTuneCheckpoint, RayTuneReport

__version__ = "0.1.0"
__all__ = [
    "Arrays",
    "Callback",
    "Channel",
    "Loss",
    "Point",
    "RayTuneCheckpoint",
    "RayTuneReport",
    "Run",
    "RunInfo",
    "Settings",
    "Task",
    "Tracker",
    "Trainer",
    "UserError",
    "load",
    "log",
    "metric_definitions",
    "tracked_run",
]

_HOMES = {
    "Arrays": "engine.batches.arrays",
    "Callback": "engine.callbacks",
    "Channel": "job.channel",
    "Loss": "engine.task",
    "Point": "tracking.tracker",
    "RayTuneCheckpoint": "tuning.callbacks",
    "RayTuneReport": "tuning.callbacks",
    "Run": "engine.callbacks",
    "RunInfo": "tracking.tracker",
    "Settings": "settings.schema",
    "Task": "engine.task",
    "Tracker": "tracking.tracker",
    "Trainer": "library.trainer",
    "UserError": "base.errors",
    "load": "model.loading",
    "log": "tracking.user_log",
    "metric_definitions": "base.console",
    "tracked_run": "tracking.user_log",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wellcar' has no attribute {name!r}")
    return getattr(importlib.import_module(f"wellcar.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
