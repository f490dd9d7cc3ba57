"""Turn a request into a Job: bring the data to this host, and settle the task, the identity and the folders."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console, secrets
from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.job.code import local_modules, may_declare, project_files
from wellcar.job.fingerprint import Identity, digest_channel, digest_code
from wellcar.job.job import Job, Source
from wellcar.model.description import saved_task
from wellcar.settings.schema import Settings, affects_result
from wellcar.settings.values import canonical, literal, merge, unknown_setting, validate
from wellcar.staging.folders import choose_folders, past_latest
from wellcar.staging.request import Request
from wellcar.staging.source import find_program, open_project
from wellcar.storage import s3
from wellcar.tasks.catalogue import BUILT_IN, built_in_names, settings_class, task_file
from wellcar.tasks.detect import detect_task

_MAIN_CHANNELS = ("train", "validation", "test", "init_from")


def check_early(request: Request) -> None:
    """Find what mistakes can be found before any download."""
    settings, task = request.settings, request.settings.task
    if settings.script:
        if not settings.source_dir:
            find_program("script", settings.script, None, None)
        return
    if settings.script_args:
        raise UserError("The words after -- (script_args) are for a script, but there is none. Give --script FILE.")
    if task in BUILT_IN:
        validate(settings_class(task), request.values, optional=request.optional)
    elif task and not (settings.source_dir and ".py:" in task):
        task_file(task)
    elif not task and (settings.resume_from or request.sources.keys() & {"init_from", "model"}):
        validate(Settings, request.values, ignore_unknown=True)  # The saved model may bring a task with more settings.
    elif not task:
        known = built_in_names()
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
            path = past_latest(Path(source.location.removeprefix("file://")).expanduser().absolute())
        channels[name] = Channel(name, path)
    return channels


def build_job(request: Request, channels: Mapping[str, Channel], scratch: Path) -> Job:
    """In the job's settings, `source_dir`, `script` and the file of `task` are absolute paths on this host."""
    origin, root = _fetch_project(request, channels, scratch)
    if request.settings.script:
        return _script_job(request, channels, scratch, origin, root)
    channels = _with_warm_start(request, channels)
    for channel in channels.values():
        if channel.name in _MAIN_CHANNELS or not channel.path.exists():
            channel.check()
    task = request.settings.task or _infer_task(request, channels, scratch)
    program, _, label = task.rpartition(":")
    if program and not request.settings.task:
        root = root or Path(program).parent  # A saved model keeps its task's project whole.
    elif program and root:
        found, root = find_program("task", program, root, request.settings.config)
        task = f"{found}:{label}"
    placed = {"task": task, **({"source_dir": str(root)} if root else {})}
    values = merge(request.values, placed)
    if file := task_file(task):
        settings = request.settings.model_copy(update=placed)
        given = {canonical(name): literal(value) for name, value in values.items()}
        given = {name: value for name, value in given.items() if not _surely_ours(name, file, label)}
    else:
        settings = validate(settings_class(task), values, optional=request.optional)
        given = settings.model_dump(mode="json", exclude_unset=True)
    data = _digests(channels, [file, settings.config, origin])
    identity = Identity(_recipe({**given, "task": label}), data, _digest_program(file, settings, channels))
    return _job(request, label, values, settings, channels, identity, scratch)


def _script_job(
    request: Request, channels: Mapping[str, Channel], scratch: Path, origin: Path | None, root: Path | None
) -> Job:
    file, root = find_program("script", str(request.settings.script), root, request.settings.config)
    settings = request.settings.model_copy(update={"script": str(file), "source_dir": root and str(root)})
    # A script reads its own host's shard, or its pipe. Neither can be compared between hosts.
    apart = {name for name, source in request.sources.items() if source.sharded or source.piped}
    whole = {name: channel for name, channel in channels.items() if name not in apart}
    for channel in whole.values():
        if not channel.path.exists():
            channel.check()
    given = {canonical(name): literal(value) for name, value in request.passed.items()}
    recipe = _recipe(given) | {"script": file.name, "script_args": secrets.redact(settings.script_args or [])}
    data = _digests(whole, [file, settings.config, origin])
    identity = Identity(recipe, data, _digest_program(file, settings, channels))
    return _job(request, file.stem, merge(request.values, request.passed), settings, channels, identity, scratch)


def _job(
    request: Request,
    label: str,
    values: Mapping[str, Any],
    settings: Settings,
    channels: Mapping[str, Channel],
    identity: Identity,
    scratch: Path,
) -> Job:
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


def _fetch_project(request: Request, channels: Mapping[str, Channel], scratch: Path) -> tuple[Path | None, Path | None]:
    """Where `source_dir` came from on this host, and its top folder."""
    if not (location := request.settings.source_dir):
        return None, None
    # A job file has made the name a path, unless it lists that channel itself.
    name = location if location in channels or os.path.exists(location) or "://" in location else Path(location).name
    source = channels.get(name) or fetch_channels({"source_dir": Source(location)}, scratch / "project")["source_dir"]
    origin, place = Path(os.path.abspath(source.path)), scratch / "source"
    # AWS's toolkit unpacks into /opt/ml/code, and scripts have come to rely on it.
    ml = request.platform.ml_folder
    if ml and location == request.platform.program.get("source_dir") and os.access(ml, os.W_OK):
        place = ml / "code"
    return origin, open_project(origin, place)


def _digest_program(file: Path | None, settings: Settings, channels: Mapping[str, Channel]) -> str:
    files = {
        *(local_modules(file) if file else ()),
        *(project_files(settings, channels) if settings.source_dir else ()),
    }
    return digest_code(files) if files else ""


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


def _surely_ours(name: str, file: Path, task: str) -> bool:
    """Whether `name` is the short name of a setting that is no part of the fingerprint, and not the task's own."""
    bare = name.removeprefix("no_")
    return not affects_result(f"wellcar_{bare}") and not may_declare(file, task, bare)


def _recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a shared setting None means "not given". For one of a task's own it can be a choice."""
    return {
        name: secrets.redact(value)
        for name, value in given.items()
        if affects_result(name.removeprefix("no_"))
        and (value is not None or name not in Settings.model_fields)
        and not secrets.is_secret(name)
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
