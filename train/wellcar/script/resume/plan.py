"""What a script's process is told about saving, and the folder through which it and its worker agree on a stop.

A signal would be the wrong way to ask for a save: launchers die of it, data workers too, and torchrun gives its ranks
only 30 s. So a trainer that can save leaves a hold, and the worker keeps the signal back until every hold is gone.
"""

import dataclasses
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "WELLCAR_RESUME"
# From the worker: it has a stop, with this signal's number; it has passed that on.
STOP, SIGNALLED = "stop", "signalled"
# From a trainer: the step of its newest whole checkpoint; it ends for the stop; the weights that `check` wants.
SAVED, ENDED, WEIGHTS = "saved", "ended", "weights"
# Also from a trainer: the step of its newest checkpoint that outlives the job; why the job must fail for lack of one.
STORED, UNSTORED = "stored", "unstored"
# The number of the training under way; that it has come to its end.
TRAINING, FINISHED = "training", "finished"


@dataclass(frozen=True, kw_only=True)
class Plan:
    store: str
    """The job's own subfolder of the checkpoint folder."""
    mailbox: str
    every: tuple[int, float]
    """Steps and seconds between checkpoints."""
    keep: int
    local: str | None = None
    """The folder for checkpoints that serve only a restart inside the job."""
    stop_seconds: float | None = None
    """What a stop has for saving. None outside a job."""
    auto: bool = True
    """Whether to join a library's trainer. `wellcar.resumable` needs no permission."""
    journal: str | None = None
    model_dir: str | None = None
    on_first_host: bool = True
    hosts: int = 1
    proof: tuple[int, int] | None = None
    """The step at which `check` wants a checkpoint, and the one at which it wants to see the weights."""

    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}


def patience(seconds: float) -> float:
    """How long a worker keeps a signal back, if it has `seconds` until it is killed."""
    return max(seconds * 0.75, seconds - 1)


def current_plan() -> Plan | None:
    """That of the job which this process is part of."""
    return Plan(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


class Mailbox:
    """It lasts for one start of the job, and serves all of a host's processes."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def post(self, name: str, text: str = "") -> None:
        draft = self.folder / f"draft-{name}-{os.getpid()}"
        draft.write_text(text)
        draft.replace(self.folder / name)

    def read(self, name: str) -> str | None:
        return (self.folder / name).read_text() if self.has(name) else None

    def has(self, name: str) -> bool:
        return os.path.exists(self.folder / name)

    def age(self, name: str) -> float:
        return time.time() - (self.folder / name).stat().st_mtime

    def count(self, name: str) -> int:
        """How often any process has counted `name` before."""
        number = 0
        while True:
            try:
                (self.folder / f"{name}-{number}").touch(exist_ok=False)
                return number
            except FileExistsError:
                number += 1

    def hold(self) -> None:
        (self.folder / f"hold-{os.getpid()}").touch()

    def release(self) -> None:
        (self.folder / f"hold-{os.getpid()}").unlink(missing_ok=True)

    def holders(self) -> list[int]:
        """Process ids. One may have died since."""
        return [int(path.name.removeprefix("hold-")) for path in self.folder.glob("hold-*")]
