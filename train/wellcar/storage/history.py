"""Keep a run's journal with its checkpoints, in immutable pieces that are named for their place and checksum.

Two live copies of a job write pieces for the same places. Each continues only its own, so no line is ever torn.
"""

import math
from pathlib import Path
from typing import IO

from wellcar.base import console
from wellcar.storage.background import Call, reason
from wellcar.storage.checkpoint_folder import SegmentName, segment_names
from wellcar.storage.store import Store, write_bytes

_SEGMENT_BYTES = 16 << 20
# A job that has just been killed may have one piece still on its way.
_PIECES_OF_A_LIVE_COPY = 2


class History:
    def __init__(self, journal: Path, store: Store) -> None:
        self._journal, self._store = journal, store
        self._own: set[SegmentName] = set()
        self._others_at_first: set[SegmentName] | None = None
        self._warned = self.is_failing = False
        self._unanswered: Call[None] | None = None

    def save(self) -> None:
        """Store the whole lines that the store lacks."""
        if not self._journal.exists():
            return
        start, others = 0, set()
        with self._journal.open("rb") as file:
            for name in segment_names(self._store):
                if not self._is_own(name, file):
                    others.add(name)
                elif name.start <= start:
                    start = max(start, name.end)
            self._notice(others)
            file.seek(start)
            while data := b"".join(line for line in file.readlines(_SEGMENT_BYTES) if line.endswith(b"\n")):
                write_bytes(self._store, str(SegmentName.of(start, data)), data)
                start += len(data)
                file.seek(start)

    def try_to_save(self, patience: float, limit: float = math.inf) -> None:
        """A store that fails, is silent for `patience` seconds or takes more than `limit` costs one warning."""
        if self._unanswered and not self._unanswered.future.done():
            patience = 0
        call = Call(self.save)
        try:
            call.result(self._store.location, patience, limit)
            self.is_failing = False
        except OSError as error:
            if not self.is_failing:
                where = self._store.location
                console.warn(f"Cannot store the run's history with its checkpoints in {where}: {reason(error)}.")
            self.is_failing, self._unanswered = True, call

    def _is_own(self, name: SegmentName, journal: IO[bytes]) -> bool:
        if name not in self._own:
            journal.seek(name.start)
            if SegmentName.of(name.start, journal.read(name.end - name.start)) == name:
                self._own.add(name)
        return name in self._own

    def _notice(self, others: set[SegmentName]) -> None:
        if self._others_at_first is None:
            self._others_at_first = others
        if len(others - self._others_at_first) >= _PIECES_OF_A_LIVE_COPY and not self._warned:
            self._warned = True
            console.warn(
                f"Another copy of this job is writing checkpoints to {self._store.location}. Each deletes the "
                "other's, and only the longer history is kept. Stop one, or give it another checkpoint_dir."
            )
