"""Find a task by its name: a built-in one, or `file.py:Name`."""

import importlib
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError, did_you_mean
from wellcar.base.processes import import_file
from wellcar.settings.schema import Settings
from wellcar.settings.values import short_name

# Each is a package here with `settings.py`, which must not import torch, and `task.py`.
BUILT_IN = {"tabular": "Tabular", "image": "Image", "text": "Text", "lm": "LanguageModel"}


def task_file(task: str) -> Path | None:
    """The user's file that `task` names, or None for a built-in task."""
    if task in BUILT_IN:
        return None
    file, _, name = task.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        nearest = did_you_mean(task, BUILT_IN)
        raise UserError(f"Unknown task {task!r}.{nearest} Give one of {', '.join(BUILT_IN)}, or path/to/file.py:Name.")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"The task's file {path} does not exist. In a container, mount it or pass it as a channel.")
    return path


def settings_class(task: str) -> type[Settings]:
    """A built-in task's settings."""
    kind: type[Settings] = getattr(
        importlib.import_module(f"wellcar.tasks.{task}.settings"), f"{BUILT_IN[task]}Settings"
    )
    return kind


def built_in_names() -> set[str]:
    names = {name for task in BUILT_IN for name in settings_class(task).model_fields}
    return names | set(map(short_name, names))


def task_class(task: str) -> Any:
    """The Task subclass. This loads torch, and runs the user's file."""
    path = task_file(task)
    if path is None:
        return getattr(importlib.import_module(f"wellcar.tasks.{task}.task"), f"{BUILT_IN[task]}Task")
    name = task.rpartition(":")[2]
    module, base = import_file(path), importlib.import_module("wellcar.engine.task").Task
    tasks = [key for key, item in vars(module).items() if isinstance(item, type) and base in item.__mro__[1:]]
    if name not in tasks:
        raise UserError(f"{path} has no subclass of wellcar.Task named {name}. It has: {', '.join(tasks) or 'none'}.")
    return getattr(module, name)
