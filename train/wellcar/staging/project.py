"""A user's project on this host: unpack it, and find its program."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from wellcar.base.errors import UserError
from wellcar.job.channel import Channel, is_marker
from wellcar.job.command import read_names
from wellcar.storage.archive import is_archive, unpack

_MOST_LISTED = 8


def project_channel(location: str, channels: Collection[str]) -> str | None:
    """The channel that `source_dir` names. A job file has made the name a path, unless it lists that channel itself."""
    name = location if location in channels or os.path.exists(location) or "://" in location else Path(location).name
    return name if name in channels else None


def open_project(path: Path, place: Path) -> Path:
    """The project's top folder. An archive, or a channel that holds nothing else, is unpacked into `place`."""
    if not os.path.exists(path):
        raise UserError(f"Setting source_dir: {path} does not exist. Give a folder, an archive or a channel's name.")
    try:
        entries = _entries(path) if path.is_dir() else [path]
    except OSError as error:
        raise UserError(f"Setting source_dir: cannot read {path}: {error.strerror}.") from None
    if len(entries) == 1 and is_archive(entries[0]):
        return unpack(entries[0], place)
    if not path.is_dir():
        raise UserError(f"Setting source_dir: {path} is neither a folder nor a .tar.gz or .zip. Give its folder.")
    return path


def find_program(setting: str, given: str, root: Path | None, config: str | None) -> tuple[Path, Path | None]:
    """The file that `given` names, and the top folder of its project."""
    path = Path(os.path.abspath(Path(given).expanduser()))
    if root is None:
        if not path.is_file():
            raise UserError(
                f"Setting {setting}: there is no file {path}. In a container, mount it or set source_dir."
                + _command_advice(setting, given)
            )
        return path, None
    if path.is_relative_to(root) and path.is_file() and not (root / given).is_file():
        return path, root
    # A job file has made the path absolute, against its own folder.
    bases = [root, *([Path(config).expanduser().absolute().parent] if config else [])]
    names = (
        [Path(given)]
        if not Path(given).is_absolute()
        else [path.relative_to(base) for base in bases if path.is_relative_to(base)]
    )
    for top in _tops(root):
        for name in names:
            if (file := Path(os.path.abspath(top / name))).is_file() and file.is_relative_to(top):
                return file, top
    if path.is_file():
        return path, root
    programs = [str(file.relative_to(root)) for file in Channel("", root).files() if file.suffix in (".py", ".sh")]
    raise UserError(
        f"Setting {setting}: there is no {names[0] if names else given} in source_dir. "
        f"It has: {', '.join(programs[:_MOST_LISTED]) or 'no program'}{', ...' * (len(programs) > _MOST_LISTED)}."
        + _command_advice(setting, given)
    )


def _command_advice(setting: str, given: str) -> str:
    name = os.path.basename(given)
    if setting != "script" or name.endswith((".py", ".sh")):
        return ""
    command = f"python -m {name}" if "." in name and " " not in name else name
    return f" For a module or a command, use: wellcar run -- {command}"


def project_top(root: Path, command: Sequence[str]) -> Path:
    """The folder in which a command finds its program."""
    return next((top for top in _tops(root) if read_names(command, top).programs), root)


def _tops(root: Path) -> Iterator[Path]:
    """People pack a project's folder as often as its contents."""
    yield root
    if len(entries := _entries(root)) == 1 and entries[0].is_dir():
        yield entries[0]


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not is_marker(entry.name)]
