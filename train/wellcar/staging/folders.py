"""Where a job writes, and the check that it can."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.job.job import Folders
from wellcar.staging.request import LOCAL_RUNS, Request
from wellcar.storage.location import local_folder
from wellcar.storage.s3 import is_s3


def choose_folders(request: Request, name: str, channels: Mapping[str, Channel]) -> Folders:
    settings, platform = request.settings, request.platform
    output = local_folder("output_dir", settings.output_dir) or platform.output
    runs = None if output else LOCAL_RUNS.absolute()
    output = output or LOCAL_RUNS.absolute() / re.sub(r"[^\w-]+", "-", name).lstrip("-")[-100:]
    model = local_folder("model_dir", settings.model_dir) or platform.model or output / "model"
    checkpoints = checkpoint_location(settings.checkpoint_dir) or str(platform.checkpoints or output / "checkpoints")
    if platform.trial and platform.job_name:
        # A tuner's trials can share a prefix and a fingerprint: it may draw a value twice, or vary only `epochs`.
        checkpoints = f"{checkpoints.rstrip('/')}/{platform.job_name}"
    for channel in channels.values():
        for folder in (output, model, Path(checkpoints)):
            if channel.name in ("train", "validation", "test") and folder.is_relative_to(channel.path):
                raise UserError(
                    f"{folder} is inside channel {channel.name}, so the job would read its own output as data. "
                    "Name the data file itself, or set output_dir to a folder outside it."
                )
    if "init_from" in channels and channels["init_from"].path.resolve() in (model.resolve(), output.resolve()):
        raise UserError(
            f"The job would write over {model}, which it starts from. Give another output_dir or model_dir."
        )
    return Folders(output, model, checkpoints, runs)


def checkpoint_location(value: str | None) -> str | None:
    return value if not value or is_s3(value) else str(local_folder("checkpoint_dir", value))


def past_latest(path: Path) -> Path:
    """`latest` moves with every job, so a path through it is settled once."""
    link = LOCAL_RUNS.absolute() / "latest"
    return link.resolve() / path.relative_to(link) if path.is_relative_to(link) else path


def reads_latest(request: Request) -> bool:
    """Whether the request may name a place through `latest`, which must then stay until the job has finished."""
    places = [Path(str(value)) for value in request.values.values()]
    places += [Path(source.location) for source in request.sources.values()]
    return any("latest" in place.parts or place.absolute() == LOCAL_RUNS.absolute() for place in places)


def point_latest(runs: Path, output: Path) -> Path | None:
    """Returns the run that it pointed to before."""
    link, before = runs / "latest", None
    with contextlib.suppress(OSError):  # Some mounts have no links.
        if link.is_symlink():
            before = runs / link.readlink().name
            link.unlink()
        link.symlink_to(output.name)
    return before
