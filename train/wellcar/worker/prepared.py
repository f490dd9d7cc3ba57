"""Prepare a sweep's data once. Trials share it unless they differ in a setting that the preparation has read."""

import contextlib
import dataclasses
import fcntl
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from wellcar.engine import randomness
from wellcar.engine.task import Task
from wellcar.job.job import Job
from wellcar.worker.assembly import apply_defaults, load_task, prepare_state

_NOTE = "prepared.json"


def prepared_task(job: Job, params: dict[str, Any]) -> tuple[Task, Any]:
    """A task whose scratch folder holds the encoded data, and the state that goes with it."""
    with _alone(job.scratch / "prepared.lock"):
        folder, note = _find(job.scratch, params) or _prepare(job, params)
    return load_task(dataclasses.replace(job, scratch=folder)), note["state"]


def _find(scratch: Path, params: dict[str, Any]) -> tuple[Path, dict[str, Any]] | None:
    for file in sorted(scratch.glob(f"prepared-*/{_NOTE}")):
        note = json.loads(file.read_bytes())
        if all(params[name] == value for name, value in note["read"].items()):
            return file.parent, note
    return None


def _prepare(job: Job, params: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    folder = job.scratch / f"prepared-{len(list(job.scratch.glob(f'prepared-*/{_NOTE}')))}"
    shutil.rmtree(folder, ignore_errors=True)  # What a failed attempt left.
    folder.mkdir()
    task, read = load_task(dataclasses.replace(job, scratch=folder)), set[str]()
    with _noting(task, read):
        task.state = prepare_state(task)
        task.defaults()
    apply_defaults(task)
    randomness.seed_all(task.settings.seed)
    with _noting(task, read):
        task.datasets()
    note = {"read": {name: value for name, value in params.items() if _was_read(name, read)}, "state": task.state}
    (folder / "draft").write_text(json.dumps(note))
    (folder / "draft").rename(folder / _NOTE)
    return folder, note


def _was_read(name: str, read: Collection[str]) -> bool:
    # model_dump, copying and printing read them all at once.
    return name in read or "__dict__" in read


@contextlib.contextmanager
def _noting(task: Task, read: set[str]) -> Iterator[None]:
    """Note the name of each setting that the task looks at."""
    plain, names = task.settings, set[str]()

    def look(self: Any, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(self, name)

    kind: Any = type(type(plain).__name__, (type(plain),), {"__getattribute__": look, "__module__": __name__})
    task.settings = kind.model_construct(plain.model_fields_set, **dict(plain))
    names.clear()
    try:
        yield
    finally:
        task.settings = plain
        read |= names


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A process that the task has forked holds the descriptor too.
