"""Callbacks that connect `Trainer` to the Ray Tune trial that it runs in."""

import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

from wellcar.base.errors import UserError, require
from wellcar.engine.task import Callback, Run

# Tune counts each report as an iteration, so a run's callbacks make one report between them: the last one sends it.
_TOGETHER: "weakref.WeakKeyDictionary[Run, list[_RayCallback]]" = weakref.WeakKeyDictionary()


class _RayCallback(Callback):
    def on_start(self, run: Run) -> None:
        require("ray.tune", "tune")
        _TOGETHER.setdefault(run, []).append(self)

    def on_epoch(self, run: Run, metrics: Mapping[str, float]) -> None:
        together = _TOGETHER[run]
        if self is not together[-1]:
            return
        from ray import tune

        reports = [item._choose(metrics) for item in together if isinstance(item, RayTuneReport)]
        values = {name: value for report in reports or [dict(metrics)] for name, value in report.items()}
        due = [item for item in together if isinstance(item, RayTuneCheckpoint) and run.epoch % item._every == 0]
        with tempfile.TemporaryDirectory(prefix="wellcar-") as folder:
            for item in due:
                run.save(Path(folder, item._filename))
            if run.rank == 0:
                tune.report(values, checkpoint=tune.Checkpoint.from_directory(folder) if due else None)


class RayTuneReport(_RayCallback):
    """Reports each epoch's metrics: all of them, one name, a list, or a dict from Tune's names to wellcar's."""

    def __init__(self, metrics: str | Iterable[str] | Mapping[str, str] | None = None) -> None:
        names = [metrics] if isinstance(metrics, str) else metrics or ()
        self._names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._seen: set[str] = set()

    def _choose(self, metrics: Mapping[str, float]) -> dict[str, float]:
        self._seen.update(metrics)
        if unknown := [name for name in self._names.values() if name not in self._seen]:
            raise UserError(f"RayTuneReport asks for {unknown[0]!r}, but an epoch's metrics are {', '.join(metrics)}.")
        # A score can be undefined in one epoch. Tune takes NaN for that, but fails on a missing name.
        return {key: metrics.get(name, float("nan")) for key, name in self._names.items()} or dict(metrics)


class RayTuneCheckpoint(_RayCallback):
    """Saves the training state as `filename` in a Tune checkpoint every `every` epochs, and resumes from it."""

    def __init__(self, filename: str = "checkpoint.pt", every: int = 1) -> None:
        if Path(filename).name != filename or filename in ("", ".."):
            raise UserError(f"RayTuneCheckpoint takes a file name, not the path {filename!r}: Tune chooses the folder.")
        if not isinstance(every, int) or every < 1:
            raise UserError(f"RayTuneCheckpoint takes every as a number of epochs, from 1, not {every!r}.")
        self._filename, self._every = filename, every

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        from ray import tune

        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as folder:
                if not (file := Path(folder, self._filename)).exists():
                    raise UserError(f"The trial's checkpoint holds no {self._filename}. Give the name that saved it.")
                run.restore(file)
