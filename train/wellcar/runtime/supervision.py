"""The outline that `train` and `tune` share: however the work ends, it becomes one outcome, which is then reported."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from wellcar.platforms.request import failure_file
from wellcar.runtime.outcome import Outcome, explain, stopped_by
from wellcar.runtime.record import FolderInUse, Record
from wellcar.runtime.signals import Interrupted, Signals


class Over(Exception):
    """Ends the work, with an outcome that is known already."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Supervision:
    def __init__(self, argv: Sequence[str]) -> None:
        self.argv, self.signals, self.cleanup = argv, Signals(), contextlib.ExitStack()
        self.failure: Path | None = failure_file(argv, os.environ)
        self.record: Record | None = None

    def run(self) -> int:
        with self.cleanup:
            try:
                try:
                    self.signals.listen()
                    outcome = self.supervise()
                finally:
                    self.signals.interrupts = False
            except Interrupted:
                outcome = stopped_by(self.signals.number)
            except Over as over:
                outcome = over.outcome
            except Exception as error:
                self.failure = None if isinstance(error, FolderInUse) else self.failure
                outcome = explain(error, [Path(tempfile.gettempdir())])
            self.end(outcome)
        return outcome.code

    def supervise(self) -> Outcome:
        raise NotImplementedError

    def end(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def forget_failures(self, stale: Path | None) -> None:
        """`stale` is where the failure went before the output folder was known."""
        for file in filter(None, (stale, self.failure)):
            with contextlib.suppress(OSError):
                file.unlink()
