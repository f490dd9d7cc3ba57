"""Decide when a checkpoint is due, and write it off the training thread."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from wellcar.engine.checkpoint.format import Checkpoints
from wellcar.engine.checkpoint.snapshot import Snapshot, check_finite
from wellcar.engine.distributed.world import World
from wellcar.journal.writer import Journal
from wellcar.settings.schema import Settings
from wellcar.settings.values import seconds
from wellcar.storage.checkpoint_folder import save_segments
from wellcar.storage.store import FolderStore


class Saver:
    """Every rank has one, and calls it alike. Rank 0's writes."""

    def __init__(self, checkpoints: Checkpoints, settings: Settings, world: World, journal: Journal | None) -> None:
        every: str = world.broadcast(settings.checkpoint_every)  # Hosts may have been given different ones.
        self._steps = int(every) if every.isdecimal() else 0
        self._seconds = 0.0 if self._steps else float(seconds(every))
        self._checkpoints, self._is_main, self._journal = checkpoints, world.is_main, journal
        self._world = world
        self._snapshot = Snapshot(world.is_main, pinned=world.device.type == "cuda")
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._last = time.monotonic()

    def due_by_step(self, step: int) -> bool:
        return self._steps > 0 and step % self._steps == 0

    def due_by_time(self, now: float) -> bool:
        """Only rank 0's clock counts. This also raises the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()
        return self._is_main and not self._steps and not self._writing and now - self._last >= self._seconds

    def save(self, step: int, state: Mapping[str, Any], best: Any, parameters: Collection[str]) -> None:
        """Training stands still only for the copy. The `best` weights never change, so they need none."""
        self.wait()
        self._world.barrier()  # Sharded ranks would otherwise wait for the last write in NCCL, which has a time-out.
        copy = {**self._snapshot.take(state), "best_weights": best}
        self._last = time.monotonic()
        if self._is_main:
            self._writing = self._thread.submit(self._write, step, copy, parameters)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, state: dict[str, Any], parameters: Collection[str]) -> None:
        check_finite(state["model"], parameters, step)
        store = self._checkpoints.store
        if self._journal and self._journal.path.exists():
            # First, so that no checkpoint is ever ahead of the history that is kept with it.
            save_segments(self._journal.path, store)
        name = self._checkpoints.write(step, state)
        if self._journal and isinstance(store, FolderStore):
            self._journal.artifact(Path(store.location, name), "checkpoint")
