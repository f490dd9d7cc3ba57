"""The values of the settings that were not given. A job keeps those that it began with, whatever has changed since."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter

from wellcar.base import console
from wellcar.base.secrets import HIDDEN, redact
from wellcar.engine.task import Task
from wellcar.settings.schema import Settings, affects_result
from wellcar.storage.checkpoint_folder import stored_events
from wellcar.storage.store import Store
from wellcar.tasks.catalogue import BUILT_IN


def apply_defaults(task: Task) -> None:
    given = task.settings.model_fields_set
    defaults = {name: value for name, value in task.defaults().items() if name not in given}
    if task.settings.max_steps:
        defaults.pop("epochs", None)
    if defaults:
        own = {name: getattr(task.settings, name) for name in given}
        task.settings = type(task.settings).model_validate({**defaults, **own})


def settle_defaults(task: Task, ranks: int, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Fill in the task's settings, and return what a checkpoint is to keep. `stored` is None for a new job."""
    given = set(task.settings.model_fields_set)
    apply_defaults(task)
    usual = _resolved(task.settings, given)
    if stored is None and task.settings.task in BUILT_IN and usual.get("batch_size", ranks) < ranks:
        console.say(
            f"The batch size is {ranks}, not the usual {usual['batch_size']}, so that each process has a sample."
        )
        _replace(task, {"batch_size": ranks})
    if kept := {name: value for name, value in (stored or {}).items() if usual.get(name, value) != value}:
        shown = ", ".join(f"{name} {value} (now {usual[name]})" for name, value in kept.items() if name != "monitor")
        if shown:
            console.say(f"This job keeps the defaults that it began with: {shown}.")
        _replace(task, kept)
    return _resolved(task.settings, given)


def defaults_in_journal(stores: Iterable[Store], checkpoint: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """For a checkpoint that holds none. The loop noted every setting as it began, apart from those that were None."""
    for store in stores:
        noted = [item["values"] for item in stored_events(store, ["params"])]
        if ours := [values for values in noted if {"model_class", "parameters", "checkpoint_every"} <= values.keys()]:
            values = {
                name: None for name, field in type(settings).model_fields.items() if field.default is None
            } | ours[-1]
            # The journal does not say whether a length was given. One that has been reached is not kept.
            if values["max_steps"] or checkpoint["ranks"][0]["batches"]["epoch"] >= values.get("epochs", 0):
                values.pop("epochs", None)
            if hidden := [name for name in values.keys() - settings.model_fields_set if values[name] == HIDDEN]:
                console.warn(f"If this job was begun with a value for {min(hidden)}, give it again, or give --fresh.")
            return {name: value for name, value in values.items() if HIDDEN not in str(value)}
    return {}


def _resolved(settings: Settings, given: set[str]) -> dict[str, Any]:
    """Without secrets, and without paths, which may differ on the next machine."""
    names = {name for name in type(settings).model_fields if affects_result(name)}
    names |= set() if settings.max_steps else {"epochs"}
    values = settings.model_dump(mode="json", include=names - given)
    safe = redact(values)
    return {name: value for name, value in values.items() if value == safe[name] and '"/' not in json.dumps(value)}


def _replace(task: Task, changes: Mapping[str, Any]) -> None:
    """The values have been through the task's validators once already, so they only get their types back."""
    fields = type(task.settings).model_fields
    typed = {name: TypeAdapter(fields[name].annotation).validate_python(value) for name, value in changes.items()}
    task.settings = task.settings.model_copy(update=typed)
