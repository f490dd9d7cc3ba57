"""The calls that users' tasks, callbacks and scripts make."""

import argparse
import contextlib
import dataclasses
import functools
import math
import numbers
import os
import shutil
import threading
import time
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console, secrets
from wellcar.journal.events import flatten
from wellcar.journal.reader import Steps
from wellcar.journal.writer import Journal
from wellcar.tracking.relay.receipt import read_receipt

JOURNAL_VARIABLE = "WELLCAR_JOURNAL"

_attached: tuple[Journal, Callable[[], int]] | None = None
_warned: set[str] = set()
_steps = functools.cache(Steps.read)
_counting = threading.Lock()


def attach(journal: Journal | None, step: Callable[[], int] = int) -> None:
    """Send `log` to this journal, at the step that `step` gives. None detaches."""
    global _attached
    _attached = (journal, step) if journal else None
    _warned.clear()


def log(
    metrics: Mapping[str, Any] | None = None,
    *,
    step: int | None = None,
    params: Any = None,
    tags: Mapping[str, Any] | None = None,
    artifact: str | os.PathLike[str] | None = None,
) -> None:
    """Send metrics, params, tags, or a file or folder to every tracker. It never waits for one.

    A tensor or an array counts as its mean. `step` defaults to the training step. On ranks other than 0, and outside
    a job, this does nothing.
    """
    if not (journal := _journal()):
        return
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"wellcar.log takes a mapping such as {{'name': 0.5}}, not {type(metrics).__name__}.")
    for kind, given in (("params", params), ("tags", tags)):
        if given is not None:
            if not isinstance(values := _plain(given), dict):
                raise TypeError(f"wellcar.log takes {kind} as a mapping or a namespace, not {type(given).__name__}.")
            secrets.remember(values)
            journal.append(kind, values=secrets.redact(values))
    if step is None and _attached:
        step = _attached[1]()
    _log_metrics(journal, metrics or {}, step)
    if artifact is not None:
        try:
            _keep(journal, Path(artifact))
        except OSError as error:
            _warn_once(f"Cannot copy {artifact}, so it is not logged: {str(error)[:300]}")


def log_from_mlflow(name: str, value: Any, step: int | None) -> None:
    """MLflow turns a missing step into 0, so the points of a name that has never had another step are counted."""
    if not (journal := _journal()):
        return
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    with _counting:
        numbered = _steps(journal.path).numbered
        if step:
            numbered.add(name)
        _log_metrics(journal, {name: value}, (step or 0) if name in numbered else None)


def tracked_run(
    tracker: str = "mlflow", *, output_dir: str | os.PathLike[str] | None = None, wait: float = 0
) -> dict[str, str] | None:
    """Where a run is: its `run_id`, and on MLflow its `tracking_uri`, `experiment_id` and `artifact_uri`.

    It is the running job's, or the one in `output_dir`. None if the tracker has not answered within `wait` seconds.
    """
    journal = _journal()
    if output_dir:
        output = Path(output_dir)
    elif journal:
        output = journal.path.parent
    else:
        return None
    until = time.monotonic() + wait
    while not (details := read_receipt(output, tracker).details) and time.monotonic() < until:
        time.sleep(0.05)
    return details or None


def _journal() -> Journal | None:
    if _attached:
        return _attached[0]
    path = os.environ.get(JOURNAL_VARIABLE)
    return Journal(Path(path)) if path and os.environ.get("RANK", "0") == "0" else None


def _log_metrics(journal: Journal, metrics: Mapping[str, Any], step: int | None) -> None:
    """Without a step, each name's points are counted."""
    by_step: dict[int, dict[str, float]] = {}
    for name, value in flatten(metrics, "/").items():
        if not all(place.is_replicate() for place in getattr(value, "placements", ())):
            # Only rank 0 is here, and would wait for the others for ever.
            _warn_once(f"Metric {name!r} is spread over the ranks, so it is skipped. Log its full_tensor().")
        elif (number := _number(value)) is None:
            _warn_once(f"Metric {name!r} is not a finite number, so it is skipped.")
        else:
            name = secrets.scrub(name, doubtful=False)
            journal.users_metrics.add(name)
            at = _steps(journal.path).take(name) if step is None else int(step)
            by_step.setdefault(at, {})[name] = number
    flags = {"counted": True} if step is None else {}
    for at, numbers_there in by_step.items():
        journal.append("metrics", step=at, scope="user", values=numbers_there, **flags)


def _number(value: Any) -> float | None:
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu().double()
        if not isinstance(value, numbers.Real) and hasattr(value, "mean"):
            value = value.mean()
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _plain(value: Any) -> Any:
    """Namespaces, dataclasses and pydantic models as dicts; whatever else JSON lacks, as text."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif not isinstance(value, type):
        for method in ("model_dump", "_asdict", "tolist"):
            if callable(getattr(type(value), method, None)):
                value = getattr(value, method)()
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else getattr(value, "__qualname__", None) or str(value)


def _keep(journal: Journal, path: Path) -> None:
    """A copy goes into the output folder: the original may be gone or changed before a tracker answers."""
    path, output = path.expanduser().resolve(), journal.path.parent.resolve()
    if not path.exists():
        _warn_once(f"There is no {path}, so it is not logged.")
    elif output.is_relative_to(path):
        _warn_once(f"{path} holds the job's own output, so it is not logged. Name a file or a folder inside it.")
    else:
        if not path.is_relative_to(output):
            source, path = path, output / "artifacts" / path.name
            path.parent.mkdir(exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, path, dirs_exist_ok=True, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(source, path)
        journal.append("artifact", path=str(path.relative_to(output)), role="file")


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        console.warn(message)
