"""A worker's phase, step and result, in a page of memory that its supervisor reads.

It outlives a crash of the worker, and needs no room on a disk that may be full by then.
"""

import json
import mmap
import struct
import sys
import time
import traceback
from enum import IntEnum
from pathlib import Path
from typing import Any

_SIZE = 1 << 18
_LOOK_SECONDS = 0.2
_BEAT = struct.Struct("qqq")
_LENGTH = struct.Struct("q")
_MOVES = struct.Struct("q")
_MOVES_AT = _BEAT.size + _LENGTH.size
_MARK = struct.Struct("q")
_FIRST_AT = _MOVES_AT + _MOVES.size
_SAVED_AT = _FIRST_AT + _MARK.size
_RESTARTS_AT = _SAVED_AT + _MARK.size
_RESULT_AT = _RESTARTS_AT + _MARK.size


class Phase(IntEnum):
    STARTING = 0
    CONNECTING_THE_GPUS = 1
    PREPARING_DATA = 2
    BUILDING_THE_MODEL = 3
    PLACING_THE_MODEL = 4
    JOINING_OTHER_RANKS = 5
    # From here on there is work that a stop must save.
    FIRST_STEP = 6
    LOADING_A_BATCH = 7
    TRAINING = 8
    SCORING = 9
    ENDING_AN_EPOCH = 10
    SAVING = 11
    RUNNING_A_SCRIPT = 12

    @property
    def beats(self) -> bool:
        """Whether it beats as it goes. In other phases, only the use of a processor or disk shows life."""
        waiting = (Phase.CONNECTING_THE_GPUS, Phase.JOINING_OTHER_RANKS)
        return self in (*waiting, Phase.LOADING_A_BATCH, Phase.TRAINING, Phase.SCORING)


class Heartbeat:
    def __init__(self, path: Path | None = None) -> None:
        """With no path, nobody is listening."""
        self.phase, self.step, self._beats = Phase.STARTING, 0, 0
        self.sharded = False
        if path is None:
            self._page = mmap.mmap(-1, _SIZE)
            return
        if not path.exists():
            path.write_bytes(bytes(_SIZE))
        with path.open("r+b") as file:
            self._page = mmap.mmap(file.fileno(), _SIZE)

    def beat(self, phase: Phase) -> None:
        if self.phase is Phase.JOINING_OTHER_RANKS:
            self._mark(_FIRST_AT, self.step)
        self.phase = phase
        self._beats += 1
        _BEAT.pack_into(self._page, 0, self._beats, self.step, phase)

    def read(self) -> tuple[int, int, Phase]:
        """The number of beats, the step and the phase."""
        beats, step, phase = _BEAT.unpack_from(self._page)
        return beats, step, Phase(phase)

    def mark_saved(self) -> None:
        """The checkpoint of this step is whole in the store, so a stop has nothing to lose."""
        self._mark(_SAVED_AT, self.step)

    def is_saved(self) -> bool:
        return self._marked(_SAVED_AT) == self.read()[1]

    def has_stepped(self) -> bool:
        return self._marked(_FIRST_AT) not in (None, self.read()[1])

    def allow_restarts(self, count: int) -> None:
        """Only a worker can know whether the name `restarts` is ours, or a setting of the task's own."""
        self._mark(_RESTARTS_AT, count)

    def allowed_restarts(self) -> int | None:
        return self._marked(_RESTARTS_AT)

    def watch_for_spinning(self, thread: int) -> None:
        """Runs for good, on a thread of its own, and counts the times that the calls on `thread` have changed.

        CUDA waits by spinning, so a collective that hangs keeps a processor as busy as compiling does. But its
        calls stay the same.
        """
        before, moves = None, 0
        while True:
            time.sleep(_LOOK_SECONDS)
            # Sharded ranks also gather weights to score and to save.
            last = Phase.SAVING if self.sharded else Phase.FIRST_STEP
            now = _calls(thread) if Phase.PLACING_THE_MODEL <= self.phase <= last else None
            before, moves = now, moves + (now != before)
            _MOVES.pack_into(self._page, _MOVES_AT, moves if now else 0)

    def moves(self) -> int:
        """What `watch_for_spinning` has counted, or 0 in a phase that has no collective to wait for."""
        count: int = _MOVES.unpack_from(self._page, _MOVES_AT)[0]
        return count

    def leave(self, result: dict[str, Any]) -> None:
        data = json.dumps(result).encode()
        self._page[_RESULT_AT : _RESULT_AT + len(data)] = data
        _LENGTH.pack_into(self._page, _BEAT.size, len(data))

    def result(self) -> dict[str, Any] | None:
        (length,) = _LENGTH.unpack_from(self._page, _BEAT.size)
        return json.loads(self._page[_RESULT_AT : _RESULT_AT + length]) if length else None

    def _mark(self, offset: int, number: int) -> None:
        _MARK.pack_into(self._page, offset, min(number + 1, sys.maxsize))

    def _marked(self, offset: int) -> int | None:
        stored: int = _MARK.unpack_from(self._page, offset)[0]
        return stored - 1 if stored else None


def _calls(thread: int) -> list[object]:
    """The innermost function, and each caller with its line."""
    frame = sys._current_frames().get(thread)
    if frame is None or frame.f_back is None:
        return []
    return [frame.f_code, *((caller.f_code, line) for caller, line in traceback.walk_stack(frame.f_back))]
