"""Whether the loop calls a task's `train_step`. Earlier releases did not, so a task may use that name for itself."""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.engine.task import Task

NAME = "train_step"


def has_loss(task: Task) -> bool:
    return getattr(task.loss, "__func__", None) is not Task.loss


def has_train_step(task: Task) -> bool:
    return callable(getattr(task, NAME, None))


def takes_own_step(task: Task, optimizers: Mapping[str, Any] | None = None) -> bool:
    """A task that worked in an earlier release has a `loss` and a lone optimizer."""
    if not has_train_step(task):
        return False
    if not has_loss(task) or (optimizers and "" not in optimizers):
        return True
    return _fits(task) and not _reference(type(task))


def warn_if_left_alone(task: Task) -> None:
    """For a task that takes the default step."""
    if not has_train_step(task):
        return
    method, reference = f"{type(task).__name__}.{NAME}", _reference(type(task))
    if not reference:
        console.warn(f"Nothing calls {method}. For wellcar to call it, its parameters must be (self, run, batch).")
    elif _fits(task):
        console.warn(
            f"wellcar does not call {method}, since the task's own code refers to it in {reference}. "
            "If wellcar is to call it, return a dict from optimizer()."
        )


def _fits(task: Task) -> bool:
    return list(inspect.signature(getattr(task, NAME)).parameters) == ["run", "batch"]


def _reference(kind: type) -> str | None:
    """A place that uses the name, in the modules that are loaded from the folders of the task's classes."""
    for file in _own_files(kind):
        text = file.read_bytes()
        if NAME.encode() in text and (line := next(_uses(ast.parse(text)), None)):
            return f"{file.name}, line {line}"
    return None


def _own_files(kind: type) -> list[Path]:
    """Not what is installed below those folders, as a virtual environment in a project is."""
    names = {base.__module__ for base in kind.__mro__ if base.__module__.partition(".")[0] != "wellcar"}
    modules = {name: module for name, module in list(sys.modules.items()) if inspect.ismodule(module)}
    # `vars`, since lazy modules import something for any attribute that is asked for.
    paths = {name: str(vars(module).get("__file__")) for name, module in modules.items()}
    files = {name: Path(path) for name, path in paths.items() if path.endswith(".py")}
    folders = {files[name].parent for name in names & files.keys()}
    found = set()
    for folder in folders:
        inside = (file for file in files.values() if file.is_relative_to(folder))
        found |= {file for file in inside if not {"site-packages", "wellcar"} & set(file.relative_to(folder).parts)}
    return sorted(file for file in found if file.is_file())


def _uses(node: ast.AST) -> Iterator[int]:
    """A `train_step` may itself call another, such as its base class's or its model's."""
    if isinstance(node, ast.FunctionDef) and node.name == NAME:
        return
    if isinstance(node, ast.Attribute) and node.attr == NAME:
        yield node.lineno
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "getattr":
        yield from (one.lineno for one in node.args if isinstance(one, ast.Constant) and one.value == NAME)
    for child in ast.iter_child_nodes(node):
        yield from _uses(child)
