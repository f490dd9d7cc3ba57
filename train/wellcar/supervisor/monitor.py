"""Watch this host's workers until the job has an outcome, whatever becomes of them or of the other hosts."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from wellcar.base import console
from wellcar.base.heartbeat import Phase
from wellcar.supervisor import nccl_log
from wellcar.supervisor.hosts import Hosts
from wellcar.supervisor.outcome import Outcome, stopped_by
from wellcar.supervisor.stop import Signals
from wellcar.supervisor.workers import Worker, stacks

_POLL = 0.02
_REPEAT_SIGNAL = 1.0
# How long a "Connection reset" waits for the failure that caused it, and a finished worker for its own exit.
_ECHO_SECONDS = 5
_EXIT_SECONDS = 20


@dataclass
class Watch:
    workers: Sequence[Worker]
    peers: Hosts
    signals: Signals
    stop_timeout: float
    stall_timeout: float
    _idle: float = 0
    _signalled: float = 0
    _echoing: float = 0

    def run(self) -> Outcome:
        last = time.monotonic()
        while True:
            time.sleep(_POLL)
            # Time that this process itself spent frozen, as in a laptop's sleep, is not the workers' stall.
            passed, last = min(time.monotonic() - last, 1), time.monotonic()
            progress = [worker.progressed() for worker in self.workers]
            self._idle = 0 if any(progress) else self._idle + passed
            if number := self.peers.stop():
                self.signals.note(number)
            self.peers.tell(idle=self._idle, stop=self.signals.number)
            if outcome := self._ended(passed) or self._stopping() or self._stalled():
                return nccl_log.with_warnings(outcome, (worker.nccl_log() for worker in self.workers))

    def _ended(self, passed: float) -> Outcome | None:
        words = [worker.result() for worker in self.workers]
        ended = [outcome for worker in self.workers if (outcome := worker.outcome())]
        if self.signals.number and any(worker.phase < Phase.JOINING_OTHER_RANKS for worker in self.workers):
            return stopped_by(self.signals.number)  # No rank can have begun.
        failures = [outcome for outcome in ended if outcome.status == "failed"]
        if own := [failure for failure in failures if not failure.secondary]:
            return own[0]
        # A thread that a task has left running must not keep a finished job alive.
        hurried = self._idle > _EXIT_SECONDS or self.signals.number
        if all(words) and not failures and (len(ended) == len(words) or hurried):
            done = words[0] or Outcome()
            if all(word and word.status != "failed" for word in words):
                return stopped_by(self.signals.number or done.code - 128) if done.stopped else done
        if elsewhere := self.peers.failure():
            # Every host shows its stacks, whichever was the first to call it a stall.
            return self._stall() if 0 < 0.9 * self.stall_timeout < self._idle else elsewhere
        if not failures:
            return None
        if self.signals.number and all(worker.phase == Phase.JOINING_OTHER_RANKS for worker in self.workers):
            return stopped_by(self.signals.number)  # The stop has ended another host's start-up.
        self._echoing += passed
        return failures[0] if self._echoing > _ECHO_SECONDS else None

    def _stopping(self) -> Outcome | None:
        left = self.signals.left(self.stop_timeout)
        if left is None:
            return None
        if self.signals.impatient:
            return Outcome(
                130, "Stopped at once by a second Ctrl-C. Work since the last checkpoint is lost.", stopped=True
            )
        if time.monotonic() - self._signalled > _REPEAT_SIGNAL:
            if not self._signalled:
                console.say(f"Stopping on {signal.Signals(self.signals.number).name}: saving the work so far.")
            self._signalled = time.monotonic()
            for worker in self.workers:
                if worker.phase >= Phase.JOINING_OTHER_RANKS:
                    worker.send(self._stop_signal())
        if left < self.stop_timeout / 2 and all(worker.phase == Phase.FIRST_STEP for worker in self.workers):
            return stopped_by(self.signals.number)  # It may compile for minutes, and there is nothing new to save.
        # What is kept back is for the stacks, the failure file and the run's status.
        return None if left > min(self.stop_timeout / 4, 1.5) else self._overrun()

    def _stop_signal(self) -> int:
        return signal.SIGTERM

    def _overrun(self) -> Outcome:
        return Outcome(
            1,
            f"The job did not stop within stop_timeout ({self.stop_timeout:g} s). {self._places()} "
            "Running it again goes on from its last whole checkpoint.",
            stacks(self.workers),
            hung=True,
        )

    def _stalled(self) -> Outcome | None:
        # A host may wait for another that is busy.
        idle = min([self._idle, *(word.idle for word in self.peers.others.values() if word.code is None)])
        return self._stall() if 0 < self.stall_timeout < idle else None

    def _stall(self) -> Outcome | None:
        return Outcome(
            1,
            f"No progress for {self.stall_timeout:g} s. {self._places()} "
            "The stacks show where it hangs. If one step is that slow, raise stall_timeout.",
            stacks(self.workers),
            hung=True,
        )

    def _places(self) -> str:
        return " ".join(f"{worker.name} is {worker.where()}." for worker in self.workers[:8])


@dataclass
class ScriptWatch(Watch):
    is_main: bool = field(default=True, kw_only=True)
    _warned: bool = False

    def _ended(self, passed: float) -> Outcome | None:
        outcome = super()._ended(passed)
        if outcome is None or outcome.status == "failed":
            return outcome
        if outcome.stopped:
            return self.workers[0].result() or outcome
        # Hosts that share no collective end at their own pace, and host 0 has the run's status to give.
        running = any(word.code is None and not word.lost for word in self.peers.others.values())
        return self.peers.failure() or (None if self.is_main and running else outcome)

    def _stop_signal(self) -> int:
        return signal.SIGINT if self.signals.number == signal.SIGINT else signal.SIGTERM

    def _overrun(self) -> Outcome:
        return Outcome(
            128 + signal.SIGKILL,
            f"The script did not end within stop_timeout ({self.stop_timeout:g} s) of "
            f"{signal.Signals(self._stop_signal()).name}, so it was killed. Raise stop_timeout if it was still saving.",
        )

    def _stall(self) -> Outcome | None:
        if not self._warned:
            console.write(
                "Warning: The script has printed nothing, and used no processor or disk, "
                f"for {self.stall_timeout:g} s. It is left running."
            )
        self._warned = True
        return self.peers.failure()

    def _stalled(self) -> Outcome | None:
        self._warned &= self._idle > 0
        return super()._stalled()
