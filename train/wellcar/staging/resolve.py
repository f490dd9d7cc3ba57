"""Turn a request into a Job: bring the data to this host, and settle the task, the identity and the folders."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.job.code import local_modules, may_declare, project_files
from wellcar.job.fingerprint import Identity, digest_channel, digest_code
from wellcar.job.job import Job, Source
from wellcar.model.description import saved_task
from wellcar.settings.schema import LaunchSettings, affects_result
from wellcar.settings.values import canonical, literal, merge, validate
from wellcar.staging.early import check_values
from wellcar.staging.folders import past_latest
from wellcar.staging.identity import counted, earlier_store, identify, place_job
from wellcar.staging.request import Request
from wellcar.staging.source import find_program, open_project
from wellcar.storage.location import bring_here
from wellcar.storage.s3 import is_s3
from wellcar.tasks.catalogue import settings_class, task_file
from wellcar.tasks.detect import detect_task

_MAIN_CHANNELS = ("train", "validation", "test", "init_from")
Channels = dict[str, Channel]


def resolve(request: Request, scratch: Path, complete: Callable[[Channels], Channels] = dict) -> Job:
    """The one way from a request to a Job. `complete` may add to the channels what other hosts were given."""
    check_early(request)
    channels = complete(fetch_channels(request.sources, scratch))
    if not (location := request.settings.resume_from):
        return build_job(request, channels, scratch)
    earlier = fetch_channels({"init_from": Source(location)}, scratch / "earlier")
    earlier["init_from"].check()
    # Without `task`, the settings or the data may suit only the one that the earlier model brings.
    with contextlib.suppress(*(() if request.settings.task else (UserError,))):
        job = build_job(request, channels, scratch)
        if store := earlier_store(earlier["init_from"].path, job.identity):
            return dataclasses.replace(job, earlier_checkpoints=store.location)
    return build_job(request, {**channels, **earlier}, scratch)


def check_early(request: Request) -> None:
    settings = request.settings
    check_values(request.values, request.sources, request.optional)
    if settings.script and not settings.source_dir:
        find_program("script", settings.script, None, None)
    elif settings.task and not settings.source_dir:
        task_file(settings.task)


def fetch_channels(sources: Mapping[str, Source], scratch: Path) -> Channels:
    channels = {}
    for index, (name, source) in enumerate(sources.items()):
        if is_s3(source.location):
            console.say(f"Downloading channel {name} from {source.location}.")
        path = bring_here(f"Channel {name}", source.location, scratch / f"download-{index}")
        channels[name] = Channel(name, past_latest(path))
    return channels


def build_job(request: Request, channels: Mapping[str, Channel], scratch: Path) -> Job:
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
    settings = request.settings.model_copy(update=placed)
    if file := task_file(task):
        given = {canonical(name): literal(value) for name, value in values.items()}
        given = {name: value for name, value in given.items() if not _surely_ours(name, file, label)}
    else:
        whole = validate(settings_class(task), values, optional=request.optional)
        given = whole.model_dump(mode="json", exclude_unset=True)
        # Only now is it known that a short name, such as `profile`, is one of ours.
        settings = settings.model_copy(
            update={name: getattr(whole, name) for name in given if name.startswith("wellcar_")}
        )
    data = _digests(channels, [file, settings.config, origin])
    identity = identify(counted({**given, "task": label}), data, _digest_program(file, settings, channels))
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
    recipe = counted(given) | {"script": file.name, "script_args": settings.script_args or []}
    data = _digests(whole, [file, settings.config, origin])
    identity = identify(recipe, data, _digest_program(file, settings, channels))
    return _job(request, file.stem, merge(request.values, request.passed), settings, channels, identity, scratch)


def _job(
    request: Request,
    label: str,
    values: Mapping[str, Any],
    settings: LaunchSettings,
    channels: Mapping[str, Channel],
    identity: Identity,
    scratch: Path,
) -> Job:
    name, identity, folders = place_job(request, label.lower(), identity, channels)
    return Job(
        name=name,
        values=values,
        settings=settings,
        channels=channels,
        cluster=request.cluster,
        folders=folders,
        identity=identity,
        scratch=scratch,
        optional=request.optional,
        attended=request.platform.attended,
        installs_package="script" in request.platform.program,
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


def _digest_program(file: Path | None, settings: LaunchSettings, channels: Mapping[str, Channel]) -> str:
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


def _digests(channels: Mapping[str, Channel], files: list[str | Path | None]) -> dict[str, str]:
    """A channel that only carries the code, the config or another channel is no further data."""
    main = [channel.path for name, channel in channels.items() if name in _MAIN_CHANNELS]
    carried = [*main, *(Path(file).absolute() for file in files if file)]
    return {
        name: digest_channel(channel)
        for name, channel in channels.items()
        if name in _MAIN_CHANNELS or not any(path.is_relative_to(channel.path) for path in carried)
    }
