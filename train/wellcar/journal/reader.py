"""Read a journal, whole or from where a reader left off, in flat memory."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from wellcar.journal.events import Event


def tail(path: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Each whole line from `offset` on, with the offset after it. Lines that a kill tore are passed over."""
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                item = json.loads(line)
            except ValueError:
                continue
            if isinstance(item, dict) and "kind" in item:
                yield item, offset


@dataclass
class Replays:
    """A job that resumes or rewinds runs again the steps since its checkpoint. This keeps each point's first copy."""

    earlier: dict[str, int] = field(default_factory=dict)
    """For each metric, the last step that was logged before the job last went back."""
    current: dict[str, int] = field(default_factory=dict)

    def filter(self, item: Event) -> Event | None:
        if item["kind"] in ("start", "rewind"):
            self.earlier.update(self.current)
            self.current.clear()
        if item["kind"] not in ("metrics", "histograms"):
            return item
        step = item["step"]
        values = {name: value for name, value in item["values"].items() if step > self.earlier.get(name, -math.inf)}
        for name in values:
            self.current[name] = max(step, self.current.get(name, step))
        return {**item, "values": values} if values else None


def history(path: Path, offset: int = 0) -> Iterator[Event]:
    """Every event of a run, with each point once."""
    replays = Replays()
    return (kept for item, _ in tail(path, offset) if (kept := replays.filter(item)))


class Steps:
    """Each name counts on from the run's earlier attempts. Points that began at 0 again would be dropped as replays."""

    def __init__(self) -> None:
        self._run: str | None = None
        self._next: dict[str, int] = {}
        self.numbered: set[str] = set()
        """The names that the script itself has given a step above 0."""

    @classmethod
    def read(cls, journal: Path) -> "Steps":
        steps = cls()
        for item, _ in tail(journal) if journal.exists() else ():
            steps.see(item)
        return steps

    def see(self, item: Event) -> None:
        if item["kind"] == "start":
            if self._run not in (None, item.get("run")):
                self._next, self.numbered = {}, set()
            self._run = item.get("run")
        elif item["kind"] == "metrics":
            for name in item["values"]:
                self.reach(name, item["step"])
            if item["step"] and not (item.get("counted") or item.get("printed")):
                self.numbered.update(item["values"])

    def reach(self, name: str, step: int) -> None:
        self._next[name] = max(self._next.get(name, 0), step + 1)

    def take(self, name: str) -> int:
        step = self._next.get(name, 0)
        self._next[name] = step + 1
        return step
