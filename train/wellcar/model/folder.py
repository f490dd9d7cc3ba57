"""Write a model folder. `model.json` goes last, so a folder that has it is whole."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wellcar import __version__
from wellcar.engine.task import Task
from wellcar.job.project import keep_task
from wellcar.job.secrets import is_secret, redact
from wellcar.job.settings import Settings, affects_result
from wellcar.model.description import DESCRIPTION, FORMAT_VERSION, MLMODEL, WEIGHTS
from wellcar.model.mlflow_model import write_mlflow_model
from wellcar.tasks.catalogue import task_file

TASK_CODE = "task"


def write_model(
    folder: Path,
    task: Task,
    model: nn.Module,
    weights: Mapping[str, torch.Tensor],
    metrics: Mapping[str, float],
    complete: bool,
) -> None:
    """`model` holds `weights`. A model from the library Trainer has no task name, and is only its weights."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (DESCRIPTION, MLMODEL):
        (folder / name).unlink(missing_ok=True)
    with (folder / WEIGHTS).open("wb") as file:
        torch.save(dict(weights), file)
    task.export(model, folder)
    settings = task.settings.model_dump(mode="json")
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "wellcar_version": __version__,
        "complete": complete,
        "task": settings["task"] and _keep_code(task, folder),
        "model_class": type(model).__name__,
        "settings": redact({name: value for name, value in settings.items() if _kept(name, task.settings)}),
        "metrics": dict(metrics),
        "classes": task.state.get("classes") if isinstance(task.state, dict) else None,
        "preprocessing": task.state,
    }
    if settings["task"] and type(task).predict is not Task.predict:
        write_mlflow_model(folder, task, folder / TASK_CODE)
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")


def _kept(setting: str, settings: Settings) -> bool:
    if setting == "task" or (is_secret(setting) and setting not in settings.model_fields_set):
        return False  # A secret's default comes back with the task's code.
    return affects_result(setting) or setting in ("epochs", "max_steps")


def _keep_code(task: Task, folder: Path) -> str:
    """Copy a user's task into the folder, and return its name as seen from there."""
    file, name = task_file(task.settings.task), str(task.settings.task).rpartition(":")[2]
    if file is None:
        return name
    return f"{TASK_CODE}/{keep_task(file, name, task.settings, task.channels, folder / TASK_CODE)}:{name}"
