"""Find here, for free, the settings that the job would refuse once its machine is running."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.model.description import saved_task
from wellcar.settings.arguments import Arguments, read_words
from wellcar.settings.schema import LaunchSettings, Settings
from wellcar.settings.values import canonical, validate
from wellcar.staging.early import check_values
from wellcar.storage.s3 import is_s3
from wellcar.submit.sections import Section
from wellcar.tasks.catalogue import BUILT_IN, built_in_names
from wellcar.tasks.detect import detect_task
from wellcar.tracking.relay.plan import tracker_names

FOLDER_SETTINGS = ("output_dir", "model_dir", "checkpoint_dir")


def check_settings(values: Mapping[str, Any], channels: Mapping[str, Path | str]) -> LaunchSettings:
    """`values` have canonical names. Returns the settings that the checks could read."""
    values = {name: read_words(value) if name == "script_args" else value for name, value in values.items()}
    settings = check_values(values, channels)
    if not values.get("script"):
        _check_for_likely_task(values, channels)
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


def _check_for_likely_task(values: Mapping[str, Any], channels: Mapping[str, Path | str]) -> None:
    """Local data and a local saved model show the task here already."""
    train = channels.get("train", channels.get("training"))
    saved = values.get("init_from") or values.get("resume_from") or channels.get("init_from") or channels.get("model")
    if values.get("task"):
        validate(Settings, values, ignore_unknown=True)
    elif saved:
        try:
            check_values(values, channels, likely=BUILT_IN)
        except UserError as error:
            if _saved_task(Path(str(saved)).expanduser()) in BUILT_IN:
                raise
            console.warn(f"{error} The job will fail, unless the saved model's task takes that.")
    elif isinstance(train, Path):
        check_values(values, channels, likely=[detect_task(Channel("train", train), values)])


def _saved_task(location: Path) -> str | None:
    with contextlib.suppress(UserError), tempfile.TemporaryDirectory(prefix="wellcar-") as scratch:
        return saved_task(Channel("init_from", location), Path(scratch)) if location.exists() else None
    return None
