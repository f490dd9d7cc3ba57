"""The outline that `train` and `tune` share: however the work ends, it becomes one outcome, which is then reported."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from wellcar.base.errors import UserError
from wellcar.job.job import Folders
from wellcar.staging.folders import point_latest, reads_latest
from wellcar.staging.request import Request, failure_file
from wellcar.supervisor.outcome import Outcome, explain, stopped_by
from wellcar.supervisor.record import FolderInUse, Record
from wellcar.supervisor.stop import Interrupted, Signals


class Over(Exception):
    """Ends the work, with an outcome that is known already."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Supervision:
    def __init__(self, argv: Sequence[str]) -> None:
        self.argv, self.signals, self.cleanup = argv, Signals(), contextlib.ExitStack()
        self.failure: Path | None = failure_file(argv, os.environ)
        self.record: Record | None = None
        self._displaced: Path | None = None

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
            # A mistake in the settings or the data must not hide the last model.
            if self._displaced and outcome.code == UserError.exit_code:
                point_latest(self._displaced.parent, self._displaced)
            self.end(outcome)
        return outcome.code

    def supervise(self) -> Outcome:
        raise NotImplementedError

    def end(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def take_latest(self, folders: Folders, request: Request) -> None:
        if folders.runs and not reads_latest(request):
            with contextlib.suppress(OSError):
                self._displaced = folders.runs / (folders.runs / "latest").readlink().name
            point_latest(folders.runs, folders.output)

    def forget_failures(self, stale: Path | None) -> None:
        """`stale` is where the failure went before the output folder was known."""
        for file in filter(None, (stale, self.failure)):
            with contextlib.suppress(OSError):
                file.unlink()
