"""In a worker: bring a stop to the process that trains, behind any launcher, and wait for what it saves."""

import contextlib
import dataclasses
import os
import signal
import time

import psutil

from wellcar.script.resume.plan import ENDED, SIGNALLED, STOP, STORED, UNSTORED, Mailbox, patience
from wellcar.supervisor.outcome import Outcome, stopped_by


class Stop:
    def __init__(self, pid: int, mailbox: Mailbox, seconds: float) -> None:
        """After `seconds` the supervisor kills this worker."""
        self.signal = 0
        self._script, self._mailbox = psutil.Process(pid), mailbox
        self._patience = patience(seconds)
        self._began = 0.0
        self._parents: dict[psutil.Process, psutil.Process] = {}
        self._signalled: set[psutil.Process] = set()
        self._spared: set[psutil.Process] = set()

    def poll(self, number: int) -> None:
        """`number` is the signal that this worker has had, if any."""
        if not self.signal:
            self.signal = number or int(self._mailbox.read(STOP) or 0)
            if not self.signal:
                return
            self._began = time.monotonic()
            self._mailbox.post(STOP, str(self.signal))
        self._meet_descendants()
        if not self._signalled:
            if not self._is_late() and any(_is_alive(pid) for pid in self._mailbox.holders()):
                return
            self._send(self._script)
            self._mailbox.post(SIGNALLED)
        # Python launchers pass a signal on, or die of it. One that does neither must not use up all the time.
        overdue = time.monotonic() - self._began > self._patience / 2
        for process, parent in self._parents.items():
            if not _is_alive(parent) or (overdue and parent in self._signalled and process not in self._spared):
                self._send(process)

    def waits(self) -> bool:
        """Whether the script has exited while something that it started may still be saving."""
        return bool(self.signal) and not self._is_late() and any(map(_is_alive, self._parents))

    def is_overdue(self) -> bool:
        """Whether the trainer has saved, and only its exit is holding things up."""
        return bool(self.signal) and self._is_late() and self._mailbox.has(ENDED)

    def settle(self, outcome: Outcome) -> Outcome:
        """Launchers report a trainer that has ended for a stop as a failure, and ranks the loss of another."""
        if not self.signal:
            return outcome
        if problem := self._mailbox.read(UNSTORED):
            return Outcome(1, problem, lasting=True)
        if self._mailbox.has(ENDED) or outcome.secondary:
            outcome = stopped_by(self.signal)
        if not outcome.stopped:
            return outcome
        if step := self._mailbox.read(STORED):
            advice = f"Step {step} is saved. Run the same command again to go on."
        else:
            advice = "Unless the script keeps checkpoints of its own, it will start from the beginning."
        return dataclasses.replace(outcome, message=f"{outcome.message} {advice}")

    def _is_late(self) -> bool:
        return time.monotonic() - self._began > self._patience

    def _meet_descendants(self) -> None:
        """While their parents live: an orphan cannot be traced."""
        pending = [self._script, *self._parents]
        children: dict[int, list[psutil.Process]] = {}
        for process in psutil.process_iter(["ppid"]):
            children.setdefault(process.info["ppid"], []).append(process)
        while pending:
            parent = pending.pop()
            for child in children.get(parent.pid, ()) if _is_alive(parent) else ():
                if child not in self._parents:
                    self._parents[child] = parent
                    pending.append(child)
                    if _is_helper(child, parent):
                        self._spared.add(child)

    def _send(self, process: psutil.Process) -> None:
        if process in self._signalled:
            return
        self._signalled.add(process)
        # A shell passes no signal on, while a Python program's helpers must outlive its last save.
        passes_on = is_python(process)
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.Signals(self.signal))
        for child in [] if passes_on else [child for child, parent in self._parents.items() if parent == process]:
            self._send(child)


def is_python(process: psutil.Process) -> bool:
    try:
        return os.path.basename(process.exe()).startswith("python")
    except psutil.Error:
        return False


def _is_helper(child: psutil.Process, parent: psutil.Process) -> bool:
    """A data worker, say. Ranks from `multiprocessing` look the same, and get the signal when their parent ends."""
    try:
        words = child.cmdline()
        return is_python(child) and (words == parent.cmdline() or "from multiprocessing" in " ".join(words))
    except psutil.Error:
        return False


def _is_alive(process: psutil.Process | int) -> bool:
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
