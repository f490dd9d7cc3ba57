"""Replace the model in a folder, so that a kill at any moment leaves the earlier model or the new one, whole.

The folder may be a mount point, may hold other files, and may allow neither renames nor links. So the new model is
written into a hidden folder inside it, and then a plan. Only then do the earlier model's files go, and the new ones
take their places, with `model.json` last. While that is missing, the hidden folder is the model.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError

DESCRIPTION = "model.json"
MLMODEL = "MLmodel"
_WORK = ".wellcar-export"
_STAGED = f"{_WORK}/model"
_PLAN = f"{_WORK}/plan.json"
# Loaders take a folder for a model by these, so they are the first to go and the last to come.
_SIGNS = ("config.json", MLMODEL, DESCRIPTION)
# An older model.json lists no files. transformers would prefer these to a later model's shards.
_UNLISTED = "model*.safetensors*"


@contextlib.contextmanager
def replacing(folder: Path, stale: Iterable[str] = ()) -> Iterator[Path]:
    """Gives an empty folder to write a model into, which then takes the place of the one in `folder`.

    The files that the earlier model lists go with it, and so do those in `stale`.
    """
    _settle(folder)
    staged = folder / _STAGED
    staged.mkdir(parents=True)
    try:
        yield staged
        plan = {"new": list_files(staged), "old": [*_earlier_files(folder), *stale]}
        (folder / _PLAN).write_text(json.dumps(plan))
    except BaseException:
        shutil.rmtree(folder / _WORK, ignore_errors=True)
        raise
    _install(folder, keep_staged=_is_described(folder))
    shutil.rmtree(folder / _WORK, ignore_errors=True)


def whole_model(folder: Path) -> Path:
    """The folder to read: `folder` itself, unless an export into it was cut short."""
    if not (folder / _WORK).is_dir() or _is_described(folder):
        return folder
    if _is_staged(folder):
        return folder / _STAGED
    if _read(folder / _PLAN):
        raise UserError(f"The export into {folder} was cut short, so it holds no whole model. Run its job again.")
    return folder


def holds_complete_model(folder: Path) -> bool:
    return bool(_read(folder / DESCRIPTION).get("complete") or _read(folder / _STAGED / DESCRIPTION).get("complete"))


def list_files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _settle(folder: Path) -> None:
    """Finish an export that was cut short, or clear away what it left."""
    if not _is_described(folder):
        if _is_staged(folder):
            _install(folder, keep_staged=True)
        elif _read(folder / _PLAN):
            _remove_planned(folder)
    shutil.rmtree(folder / _WORK, ignore_errors=True)


def _install(folder: Path, keep_staged: bool) -> None:
    staged = folder / _STAGED
    _remove_planned(folder)
    for path in staged.rglob("*"):
        if path.is_dir() and not path.is_symlink():
            (folder / path.relative_to(staged)).mkdir(parents=True, exist_ok=True)
    new = _read(folder / _PLAN)["new"]
    for name in [name for name in new if name not in _SIGNS] + [name for name in _SIGNS if name in new]:
        # With no earlier model to lose, a mount without links is spared the copy.
        with contextlib.suppress(OSError):
            os.link(staged / name, folder / name, follow_symlinks=False)
            continue
        if not keep_staged:
            with contextlib.suppress(OSError):
                os.rename(staged / name, folder / name)
                continue
        shutil.copyfile(staged / name, folder / name, follow_symlinks=False)


def _remove_planned(folder: Path) -> None:
    plan = _read(folder / _PLAN)
    for name in (DESCRIPTION, MLMODEL, *sorted({*plan["old"], *plan["new"]}, key=lambda name: name not in _SIGNS)):
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


def _earlier_files(folder: Path) -> list[str]:
    description = _read(folder / DESCRIPTION)
    if not isinstance(listed := description.get("files"), list):
        return [file.name for file in folder.glob(_UNLISTED)] if "wellcar_version" in description else []
    # The list may have come from anywhere, and must not lead out of the folder.
    paths = (folder / name for name in map(str, listed) if not os.path.isabs(name) and ".." not in Path(name).parts)
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _is_described(folder: Path) -> bool:
    return bool(_read(folder / DESCRIPTION))


def _is_staged(folder: Path) -> bool:
    plan = _read(folder / _PLAN)
    return bool(plan) and all(os.path.lexists(folder / _STAGED / name) for name in plan["new"])


def _read(file: Path) -> dict[str, Any]:
    """Nothing, if it is missing or was not written to its end."""
    try:
        fields = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}
