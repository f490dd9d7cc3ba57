"""From a name in the plan to a tracker. A new built-in tracker is one file, a line here, and its options in plan.py."""

import importlib
import sys
from pathlib import Path

from wellcar.base.errors import UserError
from wellcar.tracking.tracker import RunInfo, Tracker

PARENT = "azureml-parent"
"""A pipeline's run is a destination of its own, so that it has its own cursor and cannot hold up the step's."""

_CLASSES = {
    "mlflow": "mlflow.MlflowTracker",
    "azureml": "azureml.AzureMLTracker",
    PARENT: "azureml.AzureMLParent",
    "wandb": "wandb.WandbTracker",
    "tensorboard": "tensorboard.TensorBoardTracker",
}
_THROUGH_MLFLOW = {"azureml": "mlflow.MlflowTracker", PARENT: "mlflow.MlflowParent"}
_TITLES = {
    "mlflow": "MLflow",
    "azureml": "AzureML",
    PARENT: "AzureML's parent run",
    "wandb": "W&B",
    "tensorboard": "TensorBoard",
}


def title(name: str) -> str:
    return _TITLES.get(name, name)


def is_built_in(name: str) -> bool:
    return name in _CLASSES


def make_tracker(name: str, run: RunInfo) -> Tracker:
    if is_built_in(name):
        path = _THROUGH_MLFLOW[name] if name in _THROUGH_MLFLOW and "uri" in run.options else _CLASSES[name]
        module, _, name = f"wellcar.tracking.trackers.{path}".rpartition(".")
    elif "file" in run.options:
        file = (run.output / run.options["file"]).resolve()
        if not file.is_file():
            raise UserError(f"there is no file {file}. Say where it is now: --trackers FILE.py:{name}")
        sys.path.insert(0, str(file.parent))
        module = file.stem
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = run.options["module"]
    found = getattr(importlib.import_module(module), name, None)
    if not (isinstance(found, type) and issubclass(found, Tracker)):
        raise UserError(f"{module} has no subclass of wellcar.Tracker called {name}")
    return found(run)
