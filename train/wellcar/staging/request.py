"""Combine a platform's facts, the config file and the command line into what was asked for."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from wellcar.base import secrets
from wellcar.base.errors import UserError
from wellcar.job.command import launcher
from wellcar.job.job import Cluster, Source
from wellcar.platforms import azureml, local, sagemaker
from wellcar.platforms.platform import Platform
from wellcar.settings.arguments import (
    COMMAND,
    PLACES,
    Arguments,
    is_reserved,
    named_words,
    parse_arguments,
    read_words,
    reserved_values,
)
from wellcar.settings.command import check_alone, command_line, has_command, read_command, with_prefixes
from wellcar.settings.job_file import JobFile, read_job_file
from wellcar.settings.schema import LaunchSettings
from wellcar.settings.values import canonical, merge, validate

# The first that detects itself is the one. Each has `detect` and `read`, and may have `failure_file`.
PLATFORMS = (sagemaker, azureml, local)
LOCAL_RUNS = Path("outputs")

_CHANNEL_SETTINGS = ("train", "validation", "test", "init_from")
# `training` is the SageMaker SDK's name for a job's only channel.
_ALIASES = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}


@dataclass(frozen=True, kw_only=True)
class Request:
    """A job before its data has been fetched or its task is known."""

    platform: Platform
    values: Mapping[str, Any]
    optional: frozenset[str]
    settings: LaunchSettings
    sources: Mapping[str, Source]
    cluster: Cluster
    passed: Mapping[str, Any] = field(default_factory=dict)
    """A script's own values. `settings` then holds only the reserved ones."""
    flags: Arguments = field(default_factory=Arguments)
    """The command line, which says how a script's own values were typed."""
    kept: Sequence[str] = ()
    """The given names that a script might have meant for itself, but that are wellcar's."""
    command_folder: Path | None = None
    """The folder of the job file that gave the command."""

    @property
    def has_launcher(self) -> bool:
        return bool(launcher(self.settings.wellcar_command or []))

    @property
    def wants_ranks(self) -> bool:
        """Unasked, a script runs once on each host: Lightning and others start their own processes."""
        asked = self.settings.processes or (self.settings.hosts or 1) > 1 or self.platform.wants_ranks
        return bool(asked) and not self.has_launcher

    @property
    def stop_timeout(self) -> float:
        return self.settings.stop_timeout or self.platform.stop_timeout


def find_platform(environ: Mapping[str, str]) -> ModuleType:
    return next(platform for platform in PLATFORMS if platform.detect(environ))


class _Layers(NamedTuple):
    """The raw values from each place that gives any. Later ones win."""

    file: Mapping[str, Any]
    optional: Mapping[str, Any]
    platform: Mapping[str, Any]
    flags: Mapping[str, Any]


def read_request(argv: Sequence[str], environ: Mapping[str, str]) -> Request:
    platform: Platform = find_platform(environ).read(environ)
    arguments = parse_arguments(argv, lenient=True)
    # A job that was written for the platform's own toolkit means its script's --output_dir, not ours.
    foreign = "script" in platform.program and "script" not in map(canonical, arguments.values)
    own = {name: value for name, value in platform.values.items() if foreign and canonical(name) in PLACES}
    hyperparameters = {name: value for name, value in platform.values.items() if name not in own}
    layers = _Layers({}, platform.optional_values, merge(platform.program, hyperparameters), arguments.values)
    for values in (own, *layers, named_words(arguments.typed), named_words(arguments.words or [])):
        secrets.remember(values)
    file = _read_config(merge(*layers))
    layers = layers._replace(file=file.values if file else {})
    channels = [_located(file.channels if file else {}), {}, platform.sources, _located(arguments.channels)]
    is_command = _runs_command(layers, arguments, [name for named in channels for name in named])
    if is_command:
        layers = _command_layers(layers, arguments, file, hyperparameters, platform)
    script = is_command or bool(_shared(merge(*layers), "script").script)
    if arguments.stray and not script:
        raise UserError(arguments.stray)
    sources: dict[str, Source] = {}
    for values, named in zip(layers, channels, strict=True):
        given = _shared(values, *_CHANNEL_SETTINGS)
        sources |= {name if script else standard_name(name, named): source for name, source in named.items()}
        sources |= {name: Source(place) for name in _CHANNEL_SETTINGS if (place := getattr(given, name))}
    certain = {canonical(name) for name in (*layers.file, *layers.platform, *layers.flags)}
    values = merge(platform.defaults, *layers)
    values |= {name: read_words(value) for name, value in values.items() if canonical(name) == "script_args"}
    if is_command:
        words = read_command(values.get(COMMAND))
        values = merge(values, {COMMAND: words, "script": words[0]})
    settings = _shared(reserved_values(values) if script else values, *LaunchSettings.model_fields)
    passed = {name: value for name, value in values.items() if not is_reserved(name) and canonical(name) in certain}
    # What stands before the -- of a command can only have been meant for us.
    doubtful = merge(layers.file, layers.platform, {} if is_command else layers.flags)
    from_file = is_command and COMMAND not in merge(layers.platform, layers.flags)
    return Request(
        platform=platform,
        values=values,
        optional=frozenset(map(canonical, platform.optional_values)) - certain,
        settings=settings,
        sources=sources,
        cluster=_cluster(platform.cluster, settings),
        passed=passed | own if script else {},
        flags=arguments,
        kept=[name for name in doubtful if script and _may_be_the_scripts(name)],
        command_folder=file.path.parent if file and from_file else None,
    )


def _located(channels: Mapping[str, str]) -> Mapping[str, Source]:
    return {name: Source(location) for name, location in channels.items()}


def _read_config(values: Mapping[str, Any]) -> JobFile | None:
    if not (config := _shared(values, "config").config):
        return None
    try:
        file = read_job_file(config)
    except UserError as error:
        if "script" not in map(canonical, values):
            raise
        raise UserError(f"{error} If --config is the script's own flag, put it after --.") from None
    secrets.remember(file.values)
    return file


def _runs_command(layers: _Layers, arguments: Arguments, channels: Sequence[str]) -> bool:
    if arguments.words is not None and not _shared(merge(*layers), "script").script:
        return True
    # A pipeline's own parameter may be called `command`.
    optional = {name: value for name, value in layers.optional.items() if canonical(name) != "command"}
    return has_command(merge(*layers._replace(optional=optional)), channels)


def _command_layers(
    layers: _Layers, arguments: Arguments, file: JobFile | None, hyperparameters: Mapping[str, Any], platform: Platform
) -> _Layers:
    """The SDK uploads a project only with an `entry_point`. A command takes the place of that script."""
    if arguments.stray:
        raise UserError(f"{arguments.stray} The command goes after --, as in: wellcar run -- python train.py")
    project = {name: value for name, value in platform.program.items() if name != "script"}
    layers = _Layers(
        file=with_prefixes(file.as_command if file else {}),
        optional=layers.optional,
        platform=with_prefixes(merge(project, hyperparameters)),
        flags=with_prefixes(arguments.values) if arguments.words is None else command_line(arguments),
    )
    check_alone(merge(*layers))
    return layers


def _may_be_the_scripts(name: str) -> bool:
    plainly_ours = canonical(name) in ("script", "source_dir", "script_args") or "wellcar_" in canonical(name)
    return is_reserved(name) and not plainly_ours


def failure_file(argv: Sequence[str], environ: Mapping[str, str], output: str | Path | None = None) -> Path:
    """Where the failure goes, even when the request is what could not be read."""
    if hasattr(platform := find_platform(environ), "failure_file"):
        return Path(platform.failure_file(environ))
    flags = [word.replace("--output-dir", "--output_dir") for word in takewhile("--".__ne__, argv)]
    for index, word in enumerate(flags):
        if word.partition("=")[0] == "--output_dir" and not output:
            with contextlib.suppress(UserError):
                output = _shared(
                    parse_arguments(argv[index : index + 1 + ("=" not in word)]).values, "output_dir"
                ).output_dir
    return Path(output or LOCAL_RUNS).expanduser().absolute() / "failure"


def _shared(values: Mapping[str, Any], *names: str) -> LaunchSettings:
    wanted = {*names, *(f"no_{name}" for name in names)}
    return validate(LaunchSettings, {name: value for name, value in values.items() if canonical(name) in wanted})


def standard_name(name: str, others: Collection[str]) -> str:
    return _ALIASES[name] if name in _ALIASES and _ALIASES[name] not in others else name


def _cluster(cluster: Cluster, settings: LaunchSettings) -> Cluster:
    if settings.hosts and settings.hosts > 1 and cluster.size == 1:
        if settings.host_rank is None or not settings.master_addr:
            raise UserError("With several hosts, give each its own --host_rank, from 0, and host 0's --master_addr.")
        cluster = Cluster(settings.hosts, settings.host_rank)
    if cluster.index >= cluster.size:
        raise UserError(f"This is {cluster.name(cluster.index)}, but there are only {cluster.size}, counted from 0.")
    if cluster.local_rank is not None and settings.processes not in (None, cluster.local_size):
        if cluster.local_size > 1:
            raise UserError("A launcher already starts several ranks on this host. Leave out `processes`.")
        # AzureML starts one process on each node unless it is told otherwise. That one starts the ranks.
        cluster = dataclasses.replace(cluster, local_rank=None)
    return dataclasses.replace(
        cluster, address=settings.master_addr or cluster.address, port=settings.master_port or cluster.port
    )
