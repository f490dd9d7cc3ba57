"""A tracker refuses a whole batch for one name in it. Find that name, and send the rest."""

import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from wellcar.base import console
from wellcar.tracking.tracker import error_text, http_status

Item = TypeVar("Item", bound=tuple[Any, ...])
# The cause may have been one value, or may be mended, so a refused name gets another chance.
_REST_SECONDS = 60


class Refusals:
    """For one kind of item: a run's metrics, its params or its tags.

    `probe` raises unless the run can be used. A deleted run, a failing database and some expired tokens get a 400 too.
    """

    def __init__(self, what: str, probe: Callable[[], object], warn: Callable[[str], None]) -> None:
        self._what, self._probe, self._warn = what, probe, warn
        self.names: dict[str, float] = {}
        """When each was last refused."""
        self._taken: dict[str, list[Any]] = {}
        """The parts of a batch that arrived before an outage, which must not be sent again with the rest."""
        self._warned = False

    def send(self, items: Iterable[Item], send: Callable[[list[Item]], object]) -> None:
        """Each item starts with its name. Any error but the refusal of a name is raised."""
        groups: dict[str, list[Item]] = {}
        for item in items:
            groups.setdefault(item[0], []).append(item)
        resting = {name for name, when in self.names.items() if time.monotonic() < when + _REST_SECONDS}
        due = [group for name, group in groups.items() if name not in resting and group != self._taken.get(name)]
        if due:
            self._split(due, send)
        self._taken.clear()

    def report(self, what: str, reason: str) -> None:
        reason = " ".join(reason.split())[:300].rstrip(".")
        if not self._warned:
            self._warned = True
            self._warn(f"It refused {what}: {reason}. The {self._what}s that it refuses are only in the journal.")
        console.debug(f"Refused {what}: {reason}.")

    def _split(self, groups: list[list[Item]], send: Callable[[list[Item]], object], probed: bool = False) -> None:
        try:
            send([item for group in groups for item in group])
        except Exception as error:
            if http_status(error) not in (400, 422):
                raise
            if half := len(groups) // 2:
                self._split(groups[:half], send)
                self._split(groups[half:], send)
            elif not probed:
                self._probe()
                self._split(groups, send, probed=True)  # An outage may have ended just before the probe.
            else:
                name = groups[0][0][0]
                self.names[name] = time.monotonic()
                self.report(f"the {self._what} {name}", error_text(error))
        else:
            self._taken |= {group[0][0]: group for group in groups}
