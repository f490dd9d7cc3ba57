"""Number the points that a script gives no step."""

from pathlib import Path

from wellcar.journal.events import Event
from wellcar.journal.reader import tail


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
                self._next[name] = max(self._next.get(name, 0), item["step"] + 1)
            if item["step"] and not (item.get("counted") or item.get("printed")):
                self.numbered.update(item["values"])

    def take(self, name: str) -> int:
        step = self._next.get(name, 0)
        self._next[name] = step + 1
        return step
