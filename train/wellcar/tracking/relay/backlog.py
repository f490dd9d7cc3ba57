"""The points that one tracker has still to get, a batch at a time."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from wellcar.journal.reader import Replays, tail
from wellcar.tracking.tracker import Point, Tracker


@dataclass
class Batch:
    kind: str = "metrics"
    points: list[Point] = field(default_factory=list)
    count: int = 0
    """The cursor after this batch: it counts the points that were passed over too."""
    offset: int = 0


class Backlog:
    def __init__(
        self, journal: Path, *, origin: int, done: int, held: Mapping[str, int], tracker: Tracker, name: str
    ) -> None:
        self._journal, self._done, self._held = journal, done, held
        self._tracker, self._name, self._size = tracker, name, tracker.batch_size
        self._lengths: Counter[str] = Counter()
        self._replays = Replays()
        self._offset, self._count = origin, 0
        self._ready: deque[tuple[str, Point, int, int]] = deque()

    def take(self) -> Batch | None:
        """The next points of one kind, or None if the journal has no more for now."""
        if len(self._ready) < self._size:
            self._read_ahead()
        if not self._ready:
            return None
        batch = Batch(self._ready[0][0])
        while self._ready and self._ready[0][0] == batch.kind and len(batch.points) < self._size:
            _, point, batch.count, batch.offset = self._ready.popleft()
            batch.points.append(point)
        return batch

    def _read_ahead(self) -> None:
        for raw, offset in tail(self._journal, self._offset):
            self._offset = offset
            item = self._replays.filter(raw)
            if item is None or item["kind"] not in ("metrics", "histograms") or item.get("sent") == self._name:
                continue
            for name, value in item["values"].items():
                self._count += 1
                if self._is_thinned(name) or self._count <= self._done:
                    continue
                if item["kind"] == "metrics" and not _is_finite(value):
                    continue
                point = Point(self._tracker.metric_name(name), value, item["step"], item["time"])
                if point.step > self._held.get(point.name, -math.inf):
                    self._ready.append((item["kind"], point, self._count, self._offset))
            if len(self._ready) >= self._size:
                return

    def _is_thinned(self, name: str) -> bool:
        if not (most := self._tracker.longest_series):
            return False
        index = self._lengths[name]
        self._lengths[name] += 1
        if is_kept(index, most):
            return False
        self._tracker.run.warn(f"A metric holds {most:,} points, so long series are thinned. The journal has them all.")
        return True


def is_kept(index: int, most: int) -> bool:
    """Whether a series' point goes to a tracker that holds `most` of them. The journal alone decides, on any machine.

    Half of the room is for the first points. Then each doubling of the series gets a twentieth, ten times over.
    """
    doublings = (index // (most // 2)).bit_length()
    return not doublings or index % (5 << doublings) == 0


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
