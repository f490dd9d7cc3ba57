"""Which local files travel with a job, by their names inside the folder that they arrive in."""

import atexit
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wellcar.job.channel import Channel
from wellcar.job.code import local_modules
from wellcar.job.errors import UserError

_NOT_CODE = {"__pycache__", "mlruns", "node_modules", "outputs", "wandb"}


@dataclass(frozen=True)
class Code:
    """The user's own program: a whole `source_dir`, or one file and the modules that it imports."""

    root: Path | None
    """None when the code is in an archive or a channel, and travels as that."""
    files: dict[str, Path]
    settings: dict[str, str]
    """`task`, `script` and `source_dir`, relative to the root."""

    def placed_settings(self, folder: str) -> dict[str, str]:
        if self.root is None:
            return self.settings
        return {name: posixpath.normpath(f"{folder}/{value}") for name, value in self.settings.items()}


def find_code(values: Mapping[str, Any], source_dir: Path | None, bases: Sequence[Path]) -> Code | None:
    """`bases` are the folders that a relative path may have been written against."""
    setting = "script" if values.get("script") else "task"
    program, suffix = str(values.get(setting)), ""
    if setting == "task":
        program, colon, name = program.rpartition(":")
        suffix = colon + name
    file = Path(os.path.abspath(Path(program).expanduser())) if program else None
    if source_dir and source_dir.is_dir():
        root = Path(os.path.abspath(source_dir))
        files = {path.relative_to(root).as_posix(): path for path in _code_under(root)}
        if file is None:
            return Code(root, files, {"source_dir": "."})
        inside = next((name for name in _relative(file, [root, *bases]) if name in files), None)
        if inside is None:
            raise UserError(f"Setting {setting}: {file.name} is not among the files of source_dir, {root}.")
        return Code(root, files, {setting: inside + suffix, "source_dir": "."})
    if file is None:
        return None
    if values.get("source_dir"):
        return Code(None, {}, {setting: next(_relative(file, bases), program) + suffix})
    if file.is_file():
        files = {path.relative_to(file.parent).as_posix(): path for path in local_modules(file)}
        return Code(file.parent, files, {setting: file.name + suffix})
    if any(_relative(file, bases)):
        raise UserError(f"Setting {setting}: {file} does not exist. Check the path.")
    return None  # A path elsewhere may be one that the user has built into the image.


def data_files(source: Path) -> dict[str, Path]:
    folder = source if source.is_dir() else source.parent
    return {path.relative_to(folder).as_posix(): path for path in Channel("", source).files()}


def snapshot(files: Mapping[str, Path]) -> Path:
    """A folder of just these files, for an SDK that takes whole folders. It lasts until the process ends."""
    folder = Path(tempfile.mkdtemp(prefix="wellcar-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)
    return folder


def _relative(file: Path, bases: Sequence[Path]) -> Iterator[str]:
    return (file.relative_to(base).as_posix() for base in bases if file.is_relative_to(base))


def _code_under(folder: Path) -> Iterator[Path]:
    """Hidden files stay behind, since they hold history and credentials. So do environments and earlier runs."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _NOT_CODE:
            continue
        if path.is_file():
            yield path
        elif (
            path.is_dir() and not (path / "pyvenv.cfg").exists() and not folder.resolve().is_relative_to(path.resolve())
        ):
            yield from _code_under(path)
