"""A contender as a process, with all that it starts."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psutil


@dataclass(frozen=True)
class Contender:
    command: Sequence[object]
    steps: int = 0
    variables: Mapping[str, str] = field(default_factory=dict)


class Running:
    """It has a folder of its own, and neither outlives the `with` block."""

    def __init__(self, contender: Contender, work: Path) -> None:
        self.contender, self.folder = contender, Path(tempfile.mkdtemp(dir=work))
        self.process: psutil.Popen | None = None
        self.peak_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.each("kill")
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, **variables: str) -> Self:
        command, steps = list(map(str, self.contender.command)), str(self.contender.steps)
        environ = {**os.environ, "SPEED_STEPS": steps, **variables, **self.contender.variables}
        with open(self.folder / "log", "w") as log:
            self.started = time.time()
            self.process = psutil.Popen(command, cwd=self.folder, env=environ, stdout=log, stderr=log)
        return self

    def finish(self, expect: int = 0, watch: bool = False) -> None:
        """With `watch`, note the peak of what its processes together hold, apart from mapped files."""
        assert self.process
        while watch and self.process.poll() is None:
            self.peak_bytes = max(self.peak_bytes, sum(part.rss - part.shared for part in self.each("memory_info")))
            time.sleep(0.05)
        with self.process:  # Unlike psutil's own `wait`, this does not poll.
            pass
        self.ended = time.time()
        if self.process.returncode != expect:
            self.fail()

    def fail(self) -> None:
        sys.exit(f"{' '.join(map(str, self.contender.command))} did not end as it should:\n{self.output[-4000:]}")

    def each(self, method: str) -> list:
        """Call one of psutil's methods on each of its processes."""
        results = []
        with contextlib.suppress(psutil.Error):
            if self.process and self.process.poll() is None:
                for process in (self.process, *self.process.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        results.append(getattr(process, method)())
        return results

    @property
    def output(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def times(self) -> list[float]:
        """When each step began."""
        return list(json.loads((self.folder / "times.json").read_text()))
