"""Turn a request into a Job: bring the data to this host, and settle the task, the identity and the folders."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wellcar.job import console, secrets
from wellcar.job.channel import Channel
from wellcar.job.code import local_modules
from wellcar.job.errors import UserError
from wellcar.job.identity import Identity, digest_channel, digest_code
from wellcar.job.job import Job, Source
from wellcar.job.settings import Settings, affects_result
from wellcar.job.values import canonical, literal, merge, unknown_setting, validate
from wellcar.model.description import saved_task
from wellcar.platforms.request import Request
from wellcar.runtime.folders import choose_folders
from wellcar.storage import s3
from wellcar.tasks.catalogue import BUILT_IN, settings_class, task_file
from wellcar.tasks.detect import detect_task

_MAIN_CHANNELS = ("train", "validation", "test", "init_from")


def check_early(request: Request) -> None:
    """Find what mistakes can be found before any download."""
    task = request.settings.task
    if task in BUILT_IN:
        validate(settings_class(task), request.values, optional=request.optional)
    elif task:
        task_file(task)
    else:
        known = {name for task in BUILT_IN for name in settings_class(task).model_fields}
        allowed = known | request.optional | {f"no_{name}" for name in known}
        if unknown := [name for name in request.values if canonical(name) not in allowed]:
            raise UserError("\n".join(unknown_setting(name, sorted(known)) for name in unknown))
        validate(Settings, request.values, ignore_unknown=True)
    if "train" not in request.sources and (task in BUILT_IN or not task):
        others = f" The job's channels are: {', '.join(request.sources)}." if request.sources else ""
        raise UserError(f"There is no training data. Give --train PATH, or a channel named train.{others}")


def fetch_channels(sources: Mapping[str, Source], scratch: Path) -> dict[str, Channel]:
    channels = {}
    for index, (name, source) in enumerate(sources.items()):
        if s3.is_s3(source.location):
            console.say(f"Downloading channel {name} from {source.location}.")
            path = s3.download(source.location, scratch / f"download-{index}")
        elif re.match(r"[a-z][a-z0-9+]+:/", source.location) and not source.location.startswith("file://"):
            raise UserError(
                f"Channel {name} is {source.location}, which is no file, folder or s3:// prefix. "
                "Download it first; on AzureML, give the input the mode ro_mount or download."
            )
        else:
            path = Path(source.location.removeprefix("file://")).expanduser().absolute()
        channels[name] = Channel(name, path)
    return channels


def build_job(request: Request, channels: Mapping[str, Channel], scratch: Path) -> Job:
    channels = _with_warm_start(request, channels)
    for channel in channels.values():
        if channel.name in _MAIN_CHANNELS or not channel.path.exists():
            channel.check()
    task = request.settings.task or _infer_task(request, channels, scratch)
    values = merge(request.values, {"task": task})
    if file := task_file(task):
        settings, code = request.settings.model_copy(update={"task": task}), digest_code(local_modules(file))
        given = {canonical(name): literal(value) for name, value in values.items()}
    else:
        settings, code = validate(settings_class(task), values, optional=request.optional), ""
        given = settings.model_dump(mode="json", exclude_unset=True)
    label = task.rpartition(":")[2]
    identity = Identity(_recipe({**given, "task": label}), _digests(channels, [file, settings.config]), code)
    name = f"{settings.run_name or label.lower()}-{identity.fingerprint[:8]}"
    return Job(
        settings.run_name or request.platform.job_name or name,
        values,
        settings,
        channels,
        request.cluster,
        choose_folders(request, name, channels),
        identity,
        scratch,
        request.optional,
        request.platform.attended,
    )


def _with_warm_start(request: Request, channels: Mapping[str, Channel]) -> dict[str, Channel]:
    """SageMaker's `model` channel holds an earlier job's model, unless it is the `model` setting's."""
    found = dict(channels)
    named = {canonical(name): literal(value) for name, value in request.values.items()}.get("model")
    if "init_from" not in found and "model" in found and named not in ("model", str(found["model"].path)):
        path = found["model"].path
        if path.is_file() or (path / "model.json").exists() or any(path.glob("*.tar.gz")):
            found["init_from"] = Channel("init_from", found.pop("model").path)
    return found


def _infer_task(request: Request, channels: Mapping[str, Channel], scratch: Path) -> str:
    if "init_from" in channels and (task := saved_task(channels["init_from"], scratch)):
        reason = "as in the model that it starts from"
    else:
        task = detect_task(channels["train"], {canonical(name): value for name, value in request.values.items()})
        reason = "told from the data"
    console.say(f"Task: {task}, {reason}. Set `task` to choose another.")
    return task


def _recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: secrets.redact(value)
        for name, value in given.items()
        if affects_result(name.removeprefix("no_")) and value is not None and not secrets.is_secret(name)
    }


def _digests(channels: Mapping[str, Channel], files: list[str | Path | None]) -> dict[str, str]:
    """A channel that only carries the code, the config or another channel is no further data."""
    main = [channel.path for name, channel in channels.items() if name in _MAIN_CHANNELS]
    carried = [*main, *(Path(file).absolute() for file in files if file)]
    return {
        name: digest_channel(channel)
        for name, channel in channels.items()
        if name in _MAIN_CHANNELS or not any(path.is_relative_to(channel.path) for path in carried)
    }
