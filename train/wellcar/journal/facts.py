"""Everything that a journal says about its run, apart from the points."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wellcar.journal.events import FORMAT_VERSION, Event, flatten
from wellcar.journal.reader import tail

_MOST_CHECKPOINTS = 20


class LaterFormatError(ValueError):
    """The message says what to do."""


@dataclass
class Facts:
    starts: list[Event] = field(default_factory=list)
    begin: Event | None = None
    status: Event | None = None
    """How the latest attempt ended, if it has."""
    params: dict[str, Any] = field(default_factory=dict)
    """Flat, each with its latest value."""
    tags: dict[str, Any] = field(default_factory=dict)
    artifacts: dict[str, Event] = field(default_factory=dict)
    """The latest event for each path. Of the checkpoints, which can be thousands, only the newest are here."""
    furthest: int = 0
    """The highest step that training has reached."""
    origin: int = 0
    """The offset at which this run starts. An earlier run in the same file is passed over."""
    offset: int = 0
    _checkpoints: list[str] = field(default_factory=list)

    def read(self, path: Path) -> "Facts":
        """Take in what has been appended since the last call."""
        for item, offset in tail(path, self.offset):
            self.add(item, offset, path)
        return self

    def add(self, item: Event, offset: int, path: Path) -> None:
        match item["kind"]:
            case "start":
                if item.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
                    raise LaterFormatError(f"{path} was written by a later wellcar. Run: pip install --upgrade wellcar")
                if self.starts and self.starts[0]["run"] != item["run"]:
                    vars(self).update(vars(Facts(origin=self.offset)))
                self.starts.append(item)
                self.status = None
            case "begin":
                self.begin = item
            case "metrics" | "clock" if item.get("scope", "step") == "step":
                self.furthest = max(self.furthest, item.get("step", 0))
            case "status":
                self.status = item
            case "params":
                self.params |= flatten(item["values"])
            case "tags":
                self.tags |= flatten(item["values"])
            case "artifact":
                if item["role"] == "checkpoint" and item["path"] not in self.artifacts:
                    self._checkpoints.append(item["path"])
                    if len(self._checkpoints) > _MOST_CHECKPOINTS:
                        del self.artifacts[self._checkpoints.pop(0)]
                self.artifacts[item["path"]] = item
        self.offset = offset
