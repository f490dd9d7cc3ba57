"""What people give as a place: where it is on this host, and whether it can be written to."""

import contextlib
import os
import shutil
import sys
import uuid
from pathlib import Path

from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.settings.job_file import is_uri
from wellcar.storage.s3 import download, is_s3


def local_folder(setting: str, location: str | os.PathLike[str] | None) -> Path | None:
    """Another scheme's URL would be taken for a folder's name, and the result left on a disk that nobody reads."""
    if location and _is_remote(str(location)):
        raise UserError(f"{setting} is {location}, but it must be a folder on this machine or on a mount.")
    return _path(str(location)) if location else None


def destination(setting: str, location: str) -> str:
    """A place to write to: a path, or an s3:// location."""
    if is_s3(location):
        return location
    if _is_remote(location):
        raise UserError(f"{setting} is {location}, but it must be a path on this machine or a mount, or on s3://.")
    return os.path.expanduser(location.removeprefix("file://"))


def bring_here(what: str, location: str, folder: Path) -> Path:
    """The path of a file or a folder. One on s3:// is downloaded into `folder`."""
    if is_s3(location):
        return download(location, folder)
    if _is_remote(location):
        raise UserError(
            f"{what} is {location}, which is no file, folder or s3:// prefix. "
            "Download it first; on AzureML, give the input the mode ro_mount or download."
        )
    return _path(location)


def fetch(name: str, location: str, scratch: Path) -> Channel:
    """A saved model's input, which may also be a pipe (`-` is standard input)."""
    path = bring_here(f"Channel {name}", location, scratch / name)
    if location == "-" or path.is_fifo():
        # Readers look at a file's start before they read it, which a pipe does not allow.
        with contextlib.nullcontext(sys.stdin.buffer) if location == "-" else path.open("rb") as source:
            path = scratch / f"{name}.csv"
            with path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
    channel = Channel(name, path)
    channel.check()
    return channel


def check_writable(setting: str, folder: Path, dry: bool = False) -> None:
    """Make the folder and try it. With `dry`, only look at the permissions."""
    problem = None
    if dry:
        nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            problem = f"{nearest} is not a writable folder"
    else:
        probe = folder / f".{uuid.uuid4().hex}.sagemaker-ignore"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
            probe.unlink()
        except OSError as error:
            problem = error.strerror
    if problem:
        raise UserError(
            f"Cannot write to {folder} as user {os.getuid()}: {problem}. "
            f"Make it writable, or set {setting} to a folder that is."
        )


def _is_remote(location: str) -> bool:
    """A file's name may hold a colon, so the slash after it decides."""
    return is_uri(location) and location.partition(":")[2].startswith("/") and not location.startswith("file://")


def _path(location: str) -> Path:
    return Path(location.removeprefix("file://")).expanduser().absolute()
