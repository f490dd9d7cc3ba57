"""Start a new run from a saved model's weights and preprocessing."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.data.tables.names import listing, name_key
from wellcar.data.tables.settings import TableSettings
from wellcar.engine.checkpoint.shard import rows_of
from wellcar.engine.task import Task
from wellcar.job.channel import Channel
from wellcar.model.description import SavedModel, open_model, warn_of_withheld
from wellcar.model.restore import read_weights
from wellcar.settings.schema import Settings
from wellcar.tasks.catalogue import BUILT_IN
from wellcar.tasks.labels import label_key
from wellcar.tasks.lm import lora
from wellcar.tasks.tabular import dates
from wellcar.tasks.text.problems import problem_of

# These said how to read the earlier files.
_OF_THE_FILES = TableSettings.model_fields.keys() - {"missing"}


def inherited_values(channel: Channel, scratch: Path) -> dict[str, Any]:
    """The saved settings that say what the model is: `target`, `model` and the task's own, but not how to optimize.

    The new task may no longer have one of them, so unknown names are to be ignored.
    """
    model = open_model(channel.path, scratch)
    saved = model.settings
    if model.task == "text":
        # A few new rows may not show what the problem is.
        saved = {**saved, "problem": problem_of(model.state)}
        saved["label_separator"] = model.state["data"].get("label_separator")
    own = saved.keys() - Settings.model_fields.keys() - _OF_THE_FILES
    return {name: saved[name] for name in saved if name in ("target", "model", *own) and saved[name] is not None}


def warm_state(task: Task, channel: Channel) -> Any:
    """The saved state, so that the weights see their inputs as they were trained to.

    Only what describes the data follows the new data: `classes` gains its labels, and `data` is replaced.
    """
    saved = open_model(channel.path, task.scratch)
    _check_task(saved, task.settings)
    warn_of_withheld(saved, task.settings.model_fields_set)
    if saved.task is None or saved.state is None:
        return task.prepare(task.channels["train"])
    if not isinstance(saved.state, dict):
        return saved.state
    old, new = saved.state, _prepare_aside(task)
    _report_columns(_inputs(task, old), _inputs(task, new))
    # A later version of a user's task may fit more than the earlier one saved.
    state = (old if saved.task in BUILT_IN else new | old) | ({"data": new["data"]} if "data" in new else {})
    if saved.task in BUILT_IN and name_key(old.get("target") or "") != name_key(new.get("target") or ""):
        raise UserError(f"init_from predicts {old['target']!r}, not {new['target']!r}. Give the column its old name.")
    if saved.task == "tabular":
        state["numbers"] = list(dates.widened(old["numbers"], new["data"]["date_ranges"]))
    if saved.task == "text" and problem_of(old) != problem_of(new):
        raise UserError(
            f"init_from was trained for {problem_of(old)}, so problem cannot be {problem_of(new)}. To start from its "
            "encoder with a new head, give its folder as --model instead."
        )
    if isinstance(old.get("classes") or new.get("classes"), list):
        state["classes"] = classes = _join_classes(old.get("classes"), new.get("classes"))
        if saved.task in BUILT_IN:
            counts = dict(zip(map(_key, new["classes"]), new["class_counts"], strict=True))
            spellings = {_key(label): label for label in classes}
            state["class_counts"] = [counts.get(key, 0) for key in spellings]
            positive = new["positive_class"] if len(classes) == 2 else None
            state["positive_class"] = positive and spellings[_key(positive)]
    return state


def warm_weights(model: nn.Module, channel: Channel, scratch: Path, quiet: bool = False) -> None:
    """Load what fits, and name what does not. A head that has gained classes keeps the rows that it had.

    A rank of a sharded model reads only its own part of each weight.
    """
    saved = open_model(channel.path, scratch)
    wanted = model.state_dict()
    if saved.adapter_only:
        weights = lora.read_adapter(saved.weights)
        wanted = {name: new for name, new in wanted.items() if lora.is_adapter(name)}
    else:
        weights = read_weights(saved.weights, mapped=True)
    if saved.task == "lm":
        weights, wanted = lora.comparable(weights, wanted)
    classes = len(saved.state.get("classes") or ()) if isinstance(saved.state, dict) else 0
    fitting = {name: new for name, new in wanted.items() if name in weights and _fits(weights[name], new, classes)}
    left = [name for name in wanted if name not in fitting]
    if saved.task == "lm" and (left or len(weights) > len(wanted)):
        if saved.adapter_only:
            raise UserError(
                "init_from holds only an adapter, so lora_rank and lora_modules must stay as they were. To change "
                "them, first save a whole model: --init_from ADAPTER --adapter_only false."
            )
        # The adapters have changed. The task has read the exported weights, into which the old ones were merged.
        if not quiet:
            console.say(f"Warm start: from the merged weights of {channel.path}, as plain transformers reads them.")
        return
    if 2 * _size(fitting.values()) < _size(wanted.values()):
        name = left[0]
        found = f"has the shape {list(weights[name].shape)}" if name in weights else "is absent"
        raise UserError(
            f"init_from: most of the saved weights do not fit this model. For one, {name} {found}, and here it needs "
            f"{list(wanted[name].shape)}. Leave out the settings that change the architecture, or train without it."
        )
    # Told without importing DTensor, which takes half a second.
    sharded = {name: new for name, new in fitting.items() if hasattr(new, "to_local")}
    whole = {name: _shaped(weights[name], new) for name, new in fitting.items() if name not in sharded}
    model.load_state_dict(whole, strict=False)
    for name, new in sharded.items():
        _copy_overlap(weights[name], new.to_local(), _offsets(new))
    if quiet:
        return
    console.say(f"Warm start: loaded {len(fitting)} of {len(wanted)} tensors from {channel.path}.")
    if left:
        console.warn(f"init_from has nothing that fits {listing(left)}. These start from new values.")
    if unused := [name for name in weights if name not in wanted]:
        console.warn(f"init_from also holds {listing(unused)}, which this model does not have.")


def _check_task(saved: SavedModel, settings: Settings) -> None:
    if saved.task and settings.task != saved.task and (settings.task in BUILT_IN or saved.task in BUILT_IN):
        kind = saved.task.rpartition(":")[2]
        raise UserError(f"init_from is a model of the task {kind}, not {settings.task}. Leave out `task`.")
    if saved.task in BUILT_IN and (model := saved.settings.get("model")) and settings.model not in (None, model):
        raise UserError(f"init_from is a {model}, so model cannot be {settings.model}. Leave out one of the two.")
    if saved.task in BUILT_IN and getattr(settings, "revision", None) not in (None, saved.settings.get("revision")):
        raise UserError("init_from decides the weights, so revision would have no effect. Leave out one of the two.")


def _prepare_aside(task: Task) -> dict[str, Any]:
    """What `prepare` leaves in scratch fits its own state, and must not be taken up under the saved one."""
    scratch, task.scratch = task.scratch, Path(tempfile.mkdtemp(dir=task.scratch))
    try:
        fresh = task.prepare(task.channels["train"])
    finally:
        task.scratch = scratch
    return fresh if isinstance(fresh, dict) else {}


def _inputs(task: Task, state: Any) -> list[str]:
    before, task.state = task.state, state
    try:
        signature = task.signature()
    finally:
        task.state = before
    return list(signature[0]) if signature else []


def _report_columns(old: list[str], new: list[str]) -> None:
    known, present = set(map(name_key, old)), set(map(name_key, new))
    if added := [name for name in new if name_key(name) not in known]:
        console.warn(f"init_from was trained without the columns {listing(added)}, so they are left out.")
    if gone := [name for name in old if name_key(name) not in present]:
        console.warn(f"init_from uses the columns {listing(gone)}, which are absent or of no use in the new data.")


def _join_classes(old: list[Any] | None, new: list[Any] | None) -> list[Any]:
    if not old or not new:
        was, now = ("classes", "quantities") if old else ("quantities", "classes")
        raise UserError(f"init_from predicts {was}, but the new target is read as {now}. Check the target.")
    known, present = set(map(_key, old)), set(map(_key, new))
    if not known & present:
        console.warn(f"The classes have changed from {listing(map(str, old))} to {listing(map(str, new))}.")
        return new
    if added := [label for label in new if _key(label) not in known]:
        console.warn(f"The new data has classes that init_from lacks: {listing(map(str, added))}. They are added.")
    if absent := [str(label) for label in old if _key(label) not in present]:
        console.warn(f"The new data has no rows of init_from's classes {listing(absent)}. They are kept.")
    return old + added


def _key(label: Any) -> Any:
    return label_key(str(label))


def _fits(old: Any, new: Any, classes: int) -> bool:
    """They may differ only along the axis that counts the classes."""
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return old is not None
    changed = [was for was, now in zip(old.shape, new.shape, strict=False) if was != now]
    return old.ndim == new.ndim and changed in ([], [classes])


def _shaped(old: Any, new: Any) -> Any:
    """`old` in the shape of `new`, whose values serve for the classes that `old` lacks."""
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor) or old.shape == new.shape:
        return old
    grown = new.clone()
    _copy_overlap(old, grown, [0] * new.ndim)
    return grown


def _copy_overlap(old: torch.Tensor, part: torch.Tensor, offsets: list[int]) -> None:
    """`part` begins at `offsets` in a tensor that may be larger or smaller than `old`."""
    source = old[tuple(slice(start, start + size) for start, size in zip(offsets, part.shape, strict=True))]
    part[tuple(map(slice, source.shape))] = source


def _offsets(tensor: Any) -> list[int]:
    """Where this rank's part begins."""
    offsets, sizes, mesh = [0] * tensor.ndim, list(tensor.shape), tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard():
            own = rows_of(sizes[placement.dim], mesh.get_local_rank(axis), mesh.size(axis))
            offsets[placement.dim] += own.start
            sizes[placement.dim] = len(own)
    return offsets


def _size(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() for tensor in tensors if isinstance(tensor, torch.Tensor))
