"""A job file with its overrides, checked and sorted by how each part travels: the same for every platform."""

import json
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from wellcar.job import secrets
from wellcar.job.arguments import Arguments
from wellcar.job.channel import Channel
from wellcar.job.config import read_job_file
from wellcar.job.errors import UserError
from wellcar.job.settings import Settings
from wellcar.job.values import canonical, merge, validate
from wellcar.submit.files import Code, find_code
from wellcar.submit.sections import S, merged, read_section
from wellcar.tasks.catalogue import BUILT_IN, settings_class, task_file
from wellcar.tasks.detect import detect_task

_MAIN_CHANNELS = ("train", "validation", "test")
_FOLDERS = ("output_dir", "model_dir", "checkpoint_dir")
# Settings that can name a local file or folder, and the input that carries it. A `model` channel means a warm start.
_CARRIED = {"init_from": "init_from", "resume_from": "resume_from", "model": "pretrained", "source_dir": "source_dir"}


@dataclass(frozen=True)
class Outcome:
    """What became of a submitted job."""

    name: str
    exit_code: int | None
    """As `wellcar train` would exit, or None for a job that was not waited for."""
    output: str
    """The folder or URI that holds the job's files."""


@dataclass(frozen=True)
class Plan(Generic[S]):
    name: str
    stem: str
    """The name without the part that makes it unique."""
    image: str
    settings: dict[str, Any]
    """Raw values, under the user's own spelling. None of them is a path on this machine."""
    channels: dict[str, Path | str]
    """Local paths and URIs."""
    carried: dict[str, Path]
    """Settings that name a local file or folder."""
    code: Code | None
    folders: dict[str, Path]
    """Local output folders, which mean nothing in a cloud."""
    section: S
    follow: bool = True

    @property
    def inputs(self) -> dict[str, Path | str]:
        return {**self.channels, **{_CARRIED[name]: path for name, path in self.carried.items()}}

    def placed_settings(self, places: Mapping[str, str], code_folder: str) -> dict[str, Any]:
        """The settings as the job must see them, given where its inputs and its code will be."""
        carried = {name: places[_CARRIED[name]] for name in self.carried}
        return {**self.settings, **carried, **(self.code.placed_settings(code_folder) if self.code else {})}

    def arguments(self, places: Mapping[str, str], code_folder: str) -> list[str]:
        """The channels and settings, as a command line. An input without a place stays where it is."""
        places = {**{name: str(source) for name, source in self.inputs.items()}, **places}
        words = [f"--{name if name in _MAIN_CHANNELS else f'channel={name}'}={places[name]}" for name in self.channels]
        for name, value in self.placed_settings(places, code_folder).items():
            words.append(f"--{name}" if value is True else f"--{name}={as_text(value)}")
        return words


def as_text(value: Any) -> str:
    """Text stays as it was written, so that the job decodes it just as it would the job file."""
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def make_plan(
    platform: str, model: type[S], job_file: str | Path, given: Arguments, keys: Mapping[str, Any]
) -> Plan[S]:
    """`given` overrides the file's settings and channels, and `keys` its section for the platform."""
    file = read_job_file(job_file)
    written = file.sections.get(platform) or {}
    if not isinstance(written, Mapping):
        raise UserError(f"{file.path}: the {platform} section must be lines of `name: value`.")
    section = read_section(model, merged(written, keys), f"{file.path}, section {platform}")
    image = section.image or file.sections.get("image") or "wellcar:latest"
    if not isinstance(image, str):
        raise UserError(f"{file.path}: image must be one name, such as wellcar:latest.")

    layers = [Arguments(file.values, file.channels), given]
    if config := _by_name(merge(file.values, given.values)).get("config"):
        beneath = read_job_file(as_text(config))
        layers.insert(0, Arguments(beneath.values, beneath.channels))
    values = merge(*(layer.values for layer in layers))
    secrets.remember({**values, **section.env})
    named = _by_name(values)
    channels = _channels(layers)
    _check_settings(named, channels)

    texts = {name: value for name, value in named.items() if isinstance(value, str) and value not in channels}
    local = {name: Path(text).expanduser().absolute() for name, text in texts.items() if _could_be_path(name, text)}
    code = find_code(named, local.get("source_dir"), bases=(file.path.parent, Path.cwd()))
    folders = {name: local[name] for name in _FOLDERS if name in local}
    carried = _carried(local, code, model=file.path.parent / texts["model"] if "model" in local else None)
    taken = {"config", *_MAIN_CHANNELS, *folders, *carried, *(code.settings if code else ())}
    stem = re.sub(r"[^a-zA-Z0-9]+", "-", as_text(named.get("run_name") or file.path.stem))[:40].strip("-") or "wellcar"
    return Plan(
        name=f"{stem}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}",
        stem=stem,
        image=image,
        settings={name: value for name, value in values.items() if canonical(name) not in taken},
        channels=channels,
        carried=carried,
        code=code,
        folders=folders,
        section=section,
    )


def _by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    return {canonical(name): value for name, value in values.items()}


def _is_uri(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]+:", location))


def _could_be_path(name: str, text: str) -> bool:
    return name in (*_FOLDERS, *_CARRIED) and bool(text) and not _is_uri(text)


def _channels(layers: list[Arguments]) -> dict[str, Path | str]:
    locations: dict[str, Any] = {}
    for layer in layers:
        locations |= layer.channels
        locations |= {name: value for name, value in _by_name(layer.values).items() if name in _MAIN_CHANNELS}
    channels: dict[str, Path | str] = {}
    for name, location in locations.items():
        if location is True:
            raise UserError(f"Setting {name} needs a value: --{name} PATH.")
        if name in ("code", "settings", "checkpoints") or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UserError(
                f"Rename the channel {name!r}. Use letters, digits and _, and not code, settings or checkpoints."
            )
        if location and _is_uri(location):
            channels[name] = location
        elif location:
            channels[name] = path = Path(location).expanduser().resolve()
            Channel(name, path).check()
    return channels


def _carried(local: Mapping[str, Path], code: Code | None, model: Path | None) -> dict[str, Path]:
    carried = {name: local[name] for name in _CARRIED if name in local and name != "model"}
    if code and "source_dir" in code.settings:
        del carried["source_dir"]
    for name, path in carried.items():
        if not path.exists():
            raise UserError(f"Setting {name}: {path} does not exist. Check the path.")
    # A model is a name on a hub, unless there is such a folder.
    if model and (folder := next((path for path in (model, local["model"]) if path.is_dir()), None)):
        carried["model"] = folder
    return {name: path.resolve() for name, path in carried.items()}


def _check_settings(values: Mapping[str, Any], channels: Mapping[str, Path | str]) -> None:
    """Find here, for free, what the job would refuse once its machine is running."""
    if values.get("script"):
        return
    task, train = values.get("task"), channels.get("train", channels.get("training"))
    if isinstance(task, str) and task not in BUILT_IN:
        if ".py:" not in task:
            task_file(task)
        # Only the task itself knows its further settings, and reading it would load torch.
        validate(Settings, values, ignore_unknown=True)
        return
    if train is None:
        raise UserError(
            "The job has no training data. Add `channels: {train: PATH}` to the file, or pass --train PATH."
        )
    if isinstance(task, str):
        tasks = [task]
    else:
        tasks = [detect_task(Channel("train", train), values)] if isinstance(train, Path) else list(BUILT_IN)
    refusals = []
    for name in tasks:
        try:
            validate(settings_class(name), values)
            return
        except UserError as error:
            refusals.append(error)
    raise refusals[0]
