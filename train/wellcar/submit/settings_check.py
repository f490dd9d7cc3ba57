"""Find here, for free, the settings that the job would refuse once its machine is running."""

import contextlib
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.model.description import saved_task
from wellcar.settings.arguments import Arguments, is_reserved, read_words
from wellcar.settings.schema import Settings
from wellcar.settings.values import canonical, validate
from wellcar.storage.s3 import is_s3
from wellcar.submit.sections import Section
from wellcar.tasks.catalogue import BUILT_IN, built_in_names, settings_class, task_file
from wellcar.tasks.detect import detect_task
from wellcar.tracking.relay.plan import tracker_names

FOLDER_SETTINGS = ("output_dir", "model_dir", "checkpoint_dir")


def check_settings(values: Mapping[str, Any], channels: Mapping[str, Path | str]) -> Settings:
    """`values` have canonical names. Returns the settings that the checks could read."""
    values = {name: read_words(value) if name == "script_args" else value for name, value in values.items()}
    if values.get("script"):
        settings = validate(Settings, {name: value for name, value in values.items() if is_reserved(name)})
    elif values.get("script_args"):
        raise UserError("The words after -- (script_args) are for a script, but there is none. Give --script FILE.")
    else:
        settings = _for_a_task(values, channels)
    tracker_names(settings.trackers or ())
    for name in FOLDER_SETTINGS:
        place, in_s3 = getattr(settings, name) or "", name == "checkpoint_dir"
        if "://" in place and not (in_s3 and is_s3(place)):
            other = " or an s3:// prefix. For a cloud's own storage, pass --set checkpoints=URI" if in_s3 else ""
            raise UserError(f"{name} is {place}, but it must be a folder{other}.")
    return settings


def check_for_section_keys(given: Arguments, section: Section, values: Mapping[str, Any]) -> None:
    """`--instance_type` for `--set instance_type=` would otherwise start the job on the wrong machine."""
    takes_any = values.get("script") or ".py:" in str(values.get("task"))
    for spelled in given.values:
        if (name := canonical(spelled)) in type(section).model_fields and name not in built_in_names():
            if not takes_any:
                raise UserError(f"{name} is a key of the platform's section, not a setting. Pass --set {name}=VALUE.")
            console.warn(f"--{spelled} goes to your own code. To set the platform's {name}, pass --set {name}=VALUE.")


def _for_a_task(values: Mapping[str, Any], channels: Mapping[str, Path | str]) -> Settings:
    task, train = values.get("task"), channels.get("train", channels.get("training"))
    if isinstance(task, str) and task not in BUILT_IN:
        if ".py:" not in task:
            task_file(task)
        # Only the task itself knows its further settings, and reading it would load torch.
        return validate(Settings, values, ignore_unknown=True)
    if train is None:
        raise UserError(
            "The job has no training data. Add `channels: {train: PATH}` to the file, or pass --train PATH."
        )
    saved = values.get("init_from") or values.get("resume_from") or channels.get("init_from") or channels.get("model")
    if isinstance(task, str):
        return validate(settings_class(task), values)
    if not saved:
        return _for_any([detect_task(Channel("train", train), values)] if isinstance(train, Path) else BUILT_IN, values)
    # The saved model names the task, which may be the user's own.
    try:
        return _for_any(BUILT_IN, values)
    except UserError as error:
        if _saved_task(Path(str(saved)).expanduser()) in BUILT_IN:
            raise
        settings = validate(Settings, values, ignore_unknown=True)
        console.warn(f"{error} The job will fail, unless the saved model's task takes that.")
        return settings


def _saved_task(location: Path) -> str | None:
    with contextlib.suppress(UserError), tempfile.TemporaryDirectory(prefix="wellcar-") as scratch:
        return saved_task(Channel("init_from", location), Path(scratch)) if location.exists() else None
    return None


def _for_any(tasks: Iterable[str], values: Mapping[str, Any]) -> Settings:
    refusals = []
    for name in tasks:
        try:
            return validate(settings_class(name), values)
        except UserError as error:
            refusals.append(error)
    # The task that was meant is the one with the least to object to.
    raise min(refusals, key=lambda error: str(error).count("\n"))
