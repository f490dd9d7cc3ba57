"""Where the data for a saved model comes from, and where its results may go."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.storage.s3 import download, is_s3


def fetch(name: str, location: str, scratch: Path) -> Channel:
    """Data on this disk, from a file, a folder, an s3:// location or a pipe (`-` is standard input)."""
    path = Path(location).expanduser().absolute()
    if is_s3(location):
        path = download(location, scratch / name)
    elif location == "-" or path.is_fifo():
        # Readers look at a file's start before they read it, which a pipe does not allow.
        with contextlib.nullcontext(sys.stdin.buffer) if location == "-" else path.open("rb") as source:
            path = scratch / f"{name}.csv"
            with path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
    channel = Channel(name, path)
    channel.check()
    return channel


def destination(flag: str, location: str) -> str:
    """Another scheme's URL would be taken for a folder's name, and the result left on a disk that nobody reads."""
    if is_s3(location):
        return location
    if re.match(r"[a-z][a-z0-9+]+://", location):
        raise UserError(f"--{flag} is {location}, but it must be a path on this machine or a mount, or on s3://.")
    return os.path.expanduser(location)


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.NamedTemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another place, or mount one.") from None
