"""The points that one tracker has still to get, a batch at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from wellcar.journal.reader import Replays, tail
from wellcar.tracking.tracker import Point


@dataclass
class Batch:
    kind: str = "metrics"
    points: list[Point] = field(default_factory=list)
    count: int = 0
    """The cursor after this batch: it counts the points that were passed over too."""
    offset: int = 0


class Backlog:
    def __init__(
        self, journal: Path, origin: int, done: int, held: Mapping[str, int], rename: Callable[[str], str], size: int
    ) -> None:
        self._journal, self._done, self._held, self._rename, self._size = journal, done, held, rename, size
        self._replays = Replays()
        self._offset, self._count = origin, 0
        self._ready: deque[tuple[str, Point, int, int]] = deque()

    def take(self) -> Batch | None:
        """The next points of one kind, or None if the journal has no more for now."""
        if len(self._ready) < self._size:
            for _ in self._read():
                if len(self._ready) >= self._size:
                    break
        if not self._ready:
            return None
        batch = Batch(self._ready[0][0])
        while self._ready and self._ready[0][0] == batch.kind and len(batch.points) < self._size:
            _, point, batch.count, batch.offset = self._ready.popleft()
            batch.points.append(point)
        return batch

    def _read(self) -> Iterator[None]:
        for raw, offset in tail(self._journal, self._offset):
            self._offset = offset
            item = self._replays.filter(raw)
            if item is None or item["kind"] not in ("metrics", "histograms"):
                continue
            for name, value in item["values"].items():
                self._count += 1
                if self._count <= self._done or (item["kind"] == "metrics" and not _is_finite(value)):
                    continue
                point = Point(self._rename(name), value, item["step"], item["time"])
                if point.step > self._held.get(point.name, -math.inf):
                    self._ready.append((item["kind"], point, self._count, self._offset))
            yield


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
