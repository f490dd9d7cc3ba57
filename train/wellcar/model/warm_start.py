"""Start a new run from a saved model's weights and preprocessing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wellcar.engine.task import Task
from wellcar.job import console
from wellcar.job.channel import Channel
from wellcar.job.errors import UserError
from wellcar.job.settings import Settings
from wellcar.model.description import SavedModel, open_model
from wellcar.model.weights import read_weights
from wellcar.tasks.catalogue import BUILT_IN


def inherited_values(channel: Channel, scratch: Path) -> dict[str, Any]:
    """The saved settings that say what the model is: `target`, `model` and the task's own, but not how to optimize.

    The new task may no longer have one of them, so unknown names are to be ignored.
    """
    saved = open_model(channel.path, scratch).settings
    return {
        name: value
        for name, value in saved.items()
        if value is not None and (name in ("target", "model") or name not in Settings.model_fields)
    }


def warm_state(task: Task, channel: Channel) -> Any:
    """The saved state, so that the weights see their inputs as they were trained to.

    Two keys follow the new data: `classes` gains its new labels, and `data` is replaced.
    """
    saved = open_model(channel.path, task.scratch)
    _check_task(saved, task.settings.task)
    fresh = task.prepare(task.channels["train"])
    if saved.task is None or saved.state is None:
        return fresh
    if not isinstance(saved.state, dict) or not isinstance(fresh, dict):
        return saved.state
    _report_columns(_inputs(task, saved.state), _inputs(task, fresh))
    state = dict(saved.state)
    if "data" in fresh:
        state["data"] = fresh["data"]
    if "classes" in state or "classes" in fresh:
        state["classes"] = _join_classes(state.get("classes"), fresh.get("classes"))
    return state


def warm_weights(model: nn.Module, channel: Channel, scratch: Path) -> None:
    """Load what fits, and name what does not. A head that has gained classes keeps the rows that it had."""
    saved = open_model(channel.path, scratch)
    weights, wanted = read_weights(saved.weights), model.state_dict()
    classes = len(saved.state.get("classes") or ()) if isinstance(saved.state, dict) else 0
    fitting = {
        name: tensor
        for name, new in wanted.items()
        if name in weights and (tensor := _fit(weights[name], new, classes)) is not None
    }
    left = [name for name in wanted if name not in fitting]
    if 2 * _size(fitting.values()) < _size(wanted.values()):
        name = left[0]
        found = f"has the shape {list(weights[name].shape)}" if name in weights else "is absent"
        raise UserError(
            f"init_from: most of the saved weights do not fit this model. For one, {name} {found}, and here it needs "
            f"{list(wanted[name].shape)}. Leave out the settings that change the architecture, or train without it."
        )
    model.load_state_dict(fitting, strict=False)
    console.say(f"Warm start: loaded {len(fitting)} of {len(wanted)} tensors from {channel.path}.")
    if left:
        console.warn(f"init_from has nothing that fits {_listed(left)}. These start from new values.")
    if unused := [name for name in weights if name not in wanted]:
        console.warn(f"init_from also holds {_listed(unused)}, which this model does not have.")


def _check_task(saved: SavedModel, task: str | None) -> None:
    if saved.task and task != saved.task and (task in BUILT_IN or saved.task in BUILT_IN):
        kind = saved.task.rpartition(":")[2]
        raise UserError(f"init_from is a model of the task {kind}, but this job's task is {task}. Leave out `task`.")


def _inputs(task: Task, state: Any) -> list[str]:
    before, task.state = task.state, state
    try:
        signature = task.signature()
    finally:
        task.state = before
    return list(signature[0]) if signature else []


def _report_columns(old: list[str], new: list[str]) -> None:
    known, present = ({name.strip().casefold() for name in names} for names in (old, new))
    if added := [name for name in new if name.strip().casefold() not in known]:
        console.warn(f"init_from was trained without the columns {_listed(added)}, so they are left out.")
    if gone := [name for name in old if name.strip().casefold() not in present]:
        console.warn(f"init_from uses the columns {_listed(gone)}, which the new data lacks or does not vary in.")


def _join_classes(old: list[Any] | None, new: list[Any] | None) -> list[Any] | None:
    if bool(old) != bool(new):
        was, now = ("classes", "numbers") if old else ("numbers", "classes")
        raise UserError(f"init_from predicts {was}, but the new target holds {now}. Check `target`.")
    if not old or not new:
        return old
    known, present = set(map(str, old)), set(map(str, new))
    if not known & present:
        console.warn(f"The classes have changed from {_listed(old)} to {_listed(new)}, and are learnt anew.")
        return new
    if added := [label for label in new if str(label) not in known]:
        console.warn(f"The new data has classes that init_from lacks: {_listed(added)}. They are added.")
    if absent := [label for label in old if str(label) not in present]:
        console.warn(f"The new data has no rows of init_from's classes {_listed(absent)}. They are kept.")
    return old + added


def _fit(old: Any, new: Any, classes: int) -> Any:
    """`old` in the shape of `new`, or None. They may differ only along the axis that counts the classes."""
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or old.shape == new.shape:
        return old
    axes = [axis for axis, (was, now) in enumerate(zip(old.shape, new.shape, strict=False)) if was != now]
    if old.ndim != new.ndim or len(axes) != 1 or old.shape[axes[0]] != classes:
        return None
    kept, grown = min(classes, new.shape[axes[0]]), new.clone()
    grown.narrow(axes[0], 0, kept).copy_(old.narrow(axes[0], 0, kept))
    return grown


def _size(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() for tensor in tensors if isinstance(tensor, torch.Tensor))


def _listed(names: list[Any]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if names[8:] else "")
