"""Give steps to the points that a script logs with MLflow."""

import math
import os
import threading
from pathlib import Path
from typing import Any

from wellcar.base.secrets import scrub
from wellcar.journal.facts import Facts
from wellcar.journal.reader import history
from wellcar.journal.writer import Journal
from wellcar.tracking.user_log import JOURNAL_VARIABLE, log


class Steps:
    """MLflow turns a missing step into 0, and after a restart a point at step 0 would be skipped as a replay.

    So a name that has never had another step is counted, as printed lines are, through all of the run's attempts.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next: dict[str, int | None] | None = None
        """None for a name that has steps of its own."""

    def log(self, name: str, value: Any, step: int | None) -> None:
        if not (path := os.environ.get(JOURNAL_VARIABLE)) or os.environ.get("RANK", "0") != "0":
            return
        name = scrub(name)
        with self._lock:
            if self._next is None:
                self._next = _so_far(Path(path))
            count = self._next[name] = None if step else self._next.get(name, 0)
            if count is None or (number := _finite(value)) is None:
                log({name: value}, step=step or 0)
            else:
                Journal(Path(path)).append("metrics", step=count, scope="user", counted=True, values={name: number})
                self._next[name] = count + 1


def _so_far(journal: Path) -> dict[str, int | None]:
    found: dict[str, int | None] = {}
    for item in history(journal, Facts().read(journal).origin):
        if item["kind"] == "metrics":
            counts = item.get("counted") or item.get("printed") or not item["step"]
            found |= dict.fromkeys(item["values"], item["step"] + 1 if counts else None)
    return found


def _finite(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return number if math.isfinite(number) else None
