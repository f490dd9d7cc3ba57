"""A named input of a job."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from wellcar.base.errors import UserError

_MARKER_ENDINGS = (".sagemaker-uploading", ".sagemaker-uploaded", ".sagemaker-ignore", ".crc", "_$folder$")
_MARKER_STARTS = (".", "~$", "_committed_", "_started_")
_MARKERS = {
    *("_SUCCESS", "_metadata", "_common_metadata", "_temporary", "_delta_log", "_spark_metadata"),
    *("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"),
}


@dataclass(frozen=True)
class Channel:
    """Data on this host's disk: one file, or a folder."""

    name: str
    path: Path

    def files(self) -> list[Path]:
        """Every data file, sorted, without the hidden files and markers that tools leave beside data."""
        return list(_walk(self.path, set())) if self.path.is_dir() else [self.path]

    def check(self) -> None:
        try:
            self.path.stat()
            empty = not any(file.stat().st_size for file in self.files())
        except FileNotFoundError as error:
            raise UserError(f"Channel {self.name}: {error.filename} does not exist. Check the path or mount.") from None
        except OSError as error:
            raise UserError(f"Channel {self.name}: cannot read {error.filename}: {error.strerror}.") from None
        if empty:
            raise UserError(f"Channel {self.name} is empty: {self.path} holds no data. Check the path or S3 prefix.")


def is_marker(name: str) -> bool:
    return name in _MARKERS or name.startswith(_MARKER_STARTS) or name.endswith(_MARKER_ENDINGS)


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_marker(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry.path), above | {real})
        else:
            yield Path(entry.path)
