"""Find the pretrained model that the `model` setting names: a channel, a folder, an archive or a name on the hub."""

import re
from pathlib import Path

from wellcar.base.errors import UserError
from wellcar.engine.task import Task
from wellcar.storage.archive import is_archive, unpack

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local_model(task: Task, name: str) -> Path | None:
    """The folder that holds the model's config.json, or None if `name` can only be a name to look up.

    An archive is unpacked on the first call, so make that call in `datasets`, where one process goes first.
    """
    path = task.channels[name].path if name in task.channels else Path(name).expanduser()
    if not path.exists():
        if _HUB_NAME.fullmatch(name.removeprefix("hf-hub:")):
            return None
        raise UserError(f"The model {name} is no folder, channel or hub name. {_as_channel(task)}")
    archives = [file for file in ([path] if path.is_file() else path.iterdir()) if is_archive(file)]
    if len(archives) == 1 and not (path / "config.json").exists():
        path = task.scratch / "pretrained"
        if not path.exists():
            unpack(archives[0], path)
    if (path / "config.json").is_file():
        return path
    # Archives often wrap their files in a folder, and the hub's cache keeps them in snapshots/REVISION.
    found = [file.parent for pattern in ("*/config.json", "snapshots/*/config.json") for file in path.glob(pattern)]
    if len(found) == 1:
        return found[0]
    if found:
        raise UserError(f"{path} holds {len(found)} models. Name one of them, such as {min(found)}.")
    raise UserError(f"{path} holds no config.json. Give the whole folder of a model: its configuration and weights.")


def unloadable(task: Task, name: str, error: Exception) -> UserError:
    cause = str(error).strip().split("\n")[0][:300].rstrip(".") or type(error).__name__
    if name in task.channels or Path(name).exists():
        return UserError(f"Cannot load the model in {name}: {cause}. Check that the folder is complete.")
    return UserError(
        f"Cannot load the model {name}: {cause}. Check the name; a private or gated model needs HF_TOKEN. "
        f"{_as_channel(task)}"
    )


def _as_channel(task: Task) -> str:
    known = f" This job's channels: {', '.join(task.channels)}." if task.channels else ""
    return f"Without a network, pass its folder as a channel: --channel pretrained=PATH --model pretrained.{known}"
