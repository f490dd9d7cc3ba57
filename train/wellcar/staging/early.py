"""Find the mistakes in a job's settings before its data is downloaded, or its machine is rented."""

from collections.abc import Collection, Mapping
from typing import Any

from wellcar.base.errors import UserError
from wellcar.settings.arguments import is_reserved
from wellcar.settings.schema import LaunchSettings, Settings
from wellcar.settings.values import canonical, validate
from wellcar.tasks.catalogue import BUILT_IN, settings_class, task_file


def check_values(
    values: Mapping[str, Any], channels: Collection[str], optional: Collection[str] = (), likely: Collection[str] = ()
) -> LaunchSettings:
    """Returns the settings that could be read. If no task is given, they must suit one of the `likely` tasks."""
    shared = validate(LaunchSettings, {name: value for name, value in values.items() if is_reserved(name)})
    if shared.script:
        return shared
    if shared.script_args:
        raise UserError("The words after -- (script_args) are for a script, but there is none. Give --script FILE.")
    task = validate(LaunchSettings, {name: value for name, value in values.items() if canonical(name) == "task"}).task
    if task and ".py:" not in task:
        task_file(task)
    if task and task not in BUILT_IN:
        # Only the task itself knows its settings, and reading it would load torch.
        return validate(LaunchSettings, values, ignore_unknown=True)
    # A saved model names its task, which may be the user's own.
    saved = {"init_from", "resume_from"} & {canonical(name) for name, value in values.items() if value}
    if task or likely or not (saved or {"init_from", "model"} & set(channels)):
        settings = _for_any([task] if task else likely or BUILT_IN, values, optional)
    else:
        settings = validate(Settings, values, ignore_unknown=True)
    if not {"train", "training"} & set(channels):
        others = f" The job's channels are: {', '.join(channels)}." if channels else ""
        raise UserError(f"There is no training data. Give --train PATH, or a channel named train.{others}")
    return settings


def _for_any(tasks: Collection[str], values: Mapping[str, Any], optional: Collection[str]) -> LaunchSettings:
    refusals = []
    for name in tasks:
        try:
            return validate(settings_class(name), values, optional=optional)
        except UserError as error:
            refusals.append(error)
    # The task that was meant is the one with the least to object to.
    raise min(refusals, key=lambda error: (str(error).count("\n"), "Did you mean" not in str(error)))
