"""A worker process as its supervisor sees it: alive or not, making progress or not, and why it ended."""

import contextlib
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from wellcar.base import console, machine
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.base.processes import kill_group, spawn
from wellcar.supervisor import nccl_log
from wellcar.supervisor.outcome import Outcome, explain_death

# Below these, a process is only polling.
_BUSY_SHARE = 0.05
_BUSY_BYTES_PER_SECOND = 10_000


class _Usage(NamedTuple):
    own_seconds: float = 0
    """Of the processors."""
    descendants_seconds: float = 0
    traffic: float = 0
    """Bytes that any of them have read and written."""


class Worker:
    def __init__(self, environ: Mapping[str, str], scratch: Path, python: str, **how: Any) -> None:
        """`how` are further arguments of Popen."""
        self.name = f"Rank {environ['RANK']}" if environ["WORLD_SIZE"] != "1" else "The training process"
        self._folder = Path(tempfile.mkdtemp(prefix="rank-", dir=scratch))
        self.heartbeat = Heartbeat(self._folder / "heartbeat")
        self._oom_kills = machine.oom_kills()
        self._nccl_log = environ.get(nccl_log.FILE_VARIABLE, "")
        # The job travels by a pipe, since its settings may hold secrets. The pipe's end also means "die".
        reading, self._lifeline = os.pipe()
        # -P keeps the working folder, where the user may have a random.py, off the import path.
        command = [python, "-P", "-m", "wellcar.worker.main", str(reading), str(self._folder)]
        self._process = spawn(command, env=environ, pass_fds=[reading], **how)
        console.debug(f"{self.name} has started, as process {self._process.pid}.")
        os.close(reading)
        self._beats, self._moves, self._usage, self._measured = 0, 0, _Usage(), time.monotonic()

    def assign(self, *order: Any) -> None:
        with contextlib.suppress(BrokenPipeError), open(self._lifeline, "wb", closefd=False) as pipe:
            pickle.dump(order, pipe)

    @property
    def phase(self) -> Phase:
        return self.heartbeat.read()[2]

    @property
    def step(self) -> int:
        return self.heartbeat.read()[1]

    def where(self) -> str:
        _, step, phase = self.heartbeat.read()
        return f"{'frozen ' * self._is_frozen()}at step {step} ({phase.name.lower().replace('_', ' ')})"

    def outcome(self) -> Outcome | None:
        """None while it runs. A result that it has left counts, even if the interpreter then fails to exit cleanly."""
        if (returncode := self._process.poll()) is None:
            return None
        return self.result() or explain_death(self.name, returncode, self.where(), self._stack(), self._oom_kills)

    def result(self) -> Outcome | None:
        fields = self.heartbeat.result()
        return Outcome(**fields) if fields else None

    def progressed(self) -> bool:
        """Since the last call."""
        beats, _, phase = self.heartbeat.read()
        moved, self._beats = beats != self._beats, beats
        seconds = time.monotonic() - self._measured
        if moved or phase.beats or seconds < 0.25:
            return moved
        before, self._usage, self._measured = self._usage, self._measure(), time.monotonic()
        own, helpers, traffic = (abs(now - then) for now, then in zip(self._usage, before, strict=True))
        moves, self._moves = self._moves, self.heartbeat.moves()
        spinning = 0 < moves == self._moves
        busy = helpers + (0 if spinning else own) > _BUSY_SHARE * seconds
        return busy or traffic > _BUSY_BYTES_PER_SECOND * seconds

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def describe(self) -> str:
        """Its phase and step, and the stacks that it wrote after `send(SIGUSR1)`."""
        return f"{self.name} is {self.where()}.\n{self._stack() or 'It did not answer with its stack.'}"

    def nccl_log(self) -> str:
        return nccl_log.read(self._nccl_log, self._process.pid)

    def kill(self) -> None:
        kill_group(self._process)
        os.close(self._lifeline)

    def is_gone(self) -> bool:
        return self._process.poll() is not None

    def _is_frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return not self.is_gone() and psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def _stack(self) -> str:
        with contextlib.suppress(OSError):
            return (self._folder / "stack").read_text(errors="replace").partition("\nExtension modules:")[0]
        return ""

    def _measure(self) -> _Usage:
        own = seconds = traffic = 0.0
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            own = sum(worker.cpu_times()[:2])
            for process in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.Error, AttributeError):
                    seconds += sum(process.cpu_times()[:4])
                    counters = process.io_counters()
                    traffic += counters.read_chars + counters.write_chars
        return _Usage(own, seconds - own, traffic)


def stacks(workers: Sequence[Worker]) -> str:
    for worker in workers:
        worker.send(signal.SIGUSR1)
    time.sleep(0.3)
    return "\n".join(worker.describe() for worker in workers)
