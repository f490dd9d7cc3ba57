"""Send a file or a folder to a run, a file at a time."""

import json
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from wellcar.tracking.tracker import error_text

Send = Callable[[Path, Path], object]
"""Takes a file's name in the run, and the file."""


def upload(path: Path, place: str, send: Send) -> str:
    """Returns the place that it went to.

    On AzureML a name is taken for good once its upload has begun. So if one is taken, all the files go to a new place.
    """
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    # A folder counts as a model once it has one of these, so they must not arrive before the weights.
    files.sort(key=lambda file: {"MLmodel": 1, "model.json": 2}.get(file.name, 0))
    now = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    places = [place, f"later/{now}/{place}", f"later/{now}-{time.time_ns() % 10**9:09}/{place}"]
    while True:
        free = places.pop(0)
        try:
            for file in files:
                send(free / file.relative_to(path), file)
        except Exception as error:
            if not places or "resource conflict" not in error_text(error).lower():
                raise
        else:
            return free


def upload_to_mlflow(client: Any, run_id: str, path: Path, place: str) -> str:
    def send(name: Path, file: Path) -> None:
        client.log_artifact(run_id, str(file), name.parent.as_posix() if name.parent.name else None)

    return upload(path, place, send)


class ParamsFile:
    """Where not all params fit, the run gets them as a file."""

    def __init__(self, log_artifact: Callable[[Path, str], None]) -> None:
        self._log_artifact, self._sent = log_artifact, ""

    def send(self, params: Mapping[str, Any]) -> None:
        if (content := json.dumps(params, indent=1)) != self._sent:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "params.json")
                file.write_text(content)
                self._log_artifact(file, "file")
            self._sent = content
