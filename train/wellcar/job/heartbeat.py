"""A worker's phase, step and last word, in a page of memory that its supervisor reads.

It outlives a crash of the worker, and needs no room on a disk that may be full by then.
"""

import json
import mmap
import struct
from enum import IntEnum
from pathlib import Path
from typing import Any

_SIZE = 1 << 18
_BEAT = struct.Struct("qqq")
_LENGTH = struct.Struct("q")
_WORD_AT = _BEAT.size + _LENGTH.size


class Phase(IntEnum):
    STARTING = 0
    PREPARING_DATA = 1
    BUILDING_THE_MODEL = 2
    JOINING_OTHER_RANKS = 3
    # From here on there is work that a stop must save.
    FIRST_STEP = 4
    LOADING_A_BATCH = 5
    TRAINING = 6
    SCORING = 7
    ENDING_AN_EPOCH = 8
    SAVING = 9

    @property
    def beats(self) -> bool:
        """Whether it beats as it goes. In other phases, only the use of a processor or disk shows life."""
        return self in (Phase.JOINING_OTHER_RANKS, Phase.LOADING_A_BATCH, Phase.TRAINING, Phase.SCORING)


class Heartbeat:
    def __init__(self, path: Path | None = None) -> None:
        """With no path, nobody is listening."""
        self.phase, self.step, self._beats = Phase.STARTING, 0, 0
        if path is None:
            self._page = mmap.mmap(-1, _SIZE)
            return
        if not path.exists():
            path.write_bytes(bytes(_SIZE))
        with path.open("r+b") as file:
            self._page = mmap.mmap(file.fileno(), _SIZE)

    def beat(self, phase: Phase) -> None:
        self.phase = phase
        self._beats += 1
        _BEAT.pack_into(self._page, 0, self._beats, self.step, phase)

    def read(self) -> tuple[int, int, Phase]:
        """The number of beats, the step and the phase."""
        beats, step, phase = _BEAT.unpack_from(self._page)
        return beats, step, Phase(phase)

    def leave(self, word: dict[str, Any]) -> None:
        data = json.dumps(word).encode()
        self._page[_WORD_AT : _WORD_AT + len(data)] = data
        _LENGTH.pack_into(self._page, _BEAT.size, len(data))

    def last_word(self) -> dict[str, Any] | None:
        (length,) = _LENGTH.unpack_from(self._page, _BEAT.size)
        return json.loads(self._page[_WORD_AT : _WORD_AT + length]) if length else None
