"""A courier's files in the output folder: its progress in `tracking/NAME.json`, and its log in `tracking/NAME.log`."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from wellcar.base.secrets import scrub

FOLDER = "tracking"
FORMAT_VERSION = 1


@dataclass
class Receipt:
    run: str = ""
    destination: str = ""
    """A digest of the options that say where the run goes."""
    details: dict[str, str] = field(default_factory=dict)
    """What the tracker's `open` returned."""
    points: int = 0
    """The cursor: how many of the run's points have been dealt with."""
    offset: int = 0
    checksum: int = 0
    """Of the journal just before `offset`. A journal restored from checkpoints can differ from the one read here."""
    attempt: int = 0
    """The start time of the attempt during which `held` was asked for."""
    held: dict[str, int] = field(default_factory=dict)
    uploaded: dict[str, int] = field(default_factory=dict)
    """For each artifact's path, the time of its event."""
    skipped: list[str] = field(default_factory=list)
    """Artifacts that were gone, or were no longer this run's. A later sync looks again."""
    complete_at: int | None = None
    """The size of the journal when all of it had been delivered."""
    session: str = ""
    """The id of the Relay that started the courier. A Relay ignores receipts that have another id."""
    sent: int = 0
    status_sent: bool = False
    moved_at: float = 0
    """The `time.monotonic()` at which the upload of a finished job's model last moved."""
    error: str = ""
    warnings: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION


def receipt_path(output: Path, name: str) -> Path:
    return output / FOLDER / f"{name}.json"


def log_path(output: Path, name: str) -> Path:
    return output / FOLDER / f"{name}.log"


def append_log(output: Path, name: str, text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk is no reason to stop delivering.
        (output / FOLDER).mkdir(exist_ok=True)
        with log_path(output, name).open("a", encoding="utf-8", errors="replace") as file:
            file.write(scrub(text))


def read_receipt(output: Path, name: str) -> Receipt:
    """A lost or damaged receipt costs only time: the tracker is asked what it holds."""
    try:
        receipt = Receipt(**json.loads(receipt_path(output, name).read_bytes()))
    except (OSError, ValueError, TypeError):
        return Receipt()
    return receipt if receipt.format_version == FORMAT_VERSION else Receipt()


def write_receipt(output: Path, name: str, receipt: Receipt) -> None:
    path = receipt_path(output, name)
    draft, content = path.with_suffix(".new"), json.dumps(dataclasses.asdict(receipt), indent=1)
    path.parent.mkdir(exist_ok=True)
    draft.write_text(content)
    try:
        draft.replace(path)
    except OSError:  # Some mounted stores cannot rename.
        path.write_text(content)
        draft.unlink()


def discard_receipts(output: Path, run: str, destinations: Mapping[str, str]) -> None:
    """Delete the receipts of another run or an earlier destination, which would give `tracked_run` a wrong id."""
    for path in (output / FOLDER).glob("*.json"):
        old = read_receipt(output, path.stem)
        if old.run and (old.run, old.destination) != (run, destinations.get(path.stem, old.destination)):
            path.unlink()


def checksum(journal: Path, offset: int) -> int:
    with journal.open("rb") as file:
        start = file.seek(max(0, offset - 1024))
        return zlib.crc32(file.read(offset - start))
