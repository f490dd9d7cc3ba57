"""Watch this host's workers until the job has an outcome, whatever becomes of them or of the other hosts."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from wellcar.base import console
from wellcar.base.heartbeat import Phase
from wellcar.supervisor import nccl_log
from wellcar.supervisor.hosts import Hosts
from wellcar.supervisor.outcome import Outcome, stopped_by
from wellcar.supervisor.stop import Deadline
from wellcar.supervisor.workers import Worker, stacks

_POLL = 0.02
_REPEAT_SIGNAL = 1.0
# How long a "Connection reset" waits for the failure that caused it, and a finished worker for its own exit.
_ECHO_SECONDS = 5
_EXIT_SECONDS = 20
# This asks a script's worker for the script's stacks.
STALLED = signal.SIGUSR2
_STACKS_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How a program's stops, stalls and restarts are treated. The defaults suit our own loop, whose insides we know."""

    fails_on_stall: Callable[[], bool] = lambda: True
    progress: Callable[[int], tuple[int, ...] | None] = lambda step: (step,)
    """How far an attempt got, given its workers' step. None if a restart would lose all of that."""
    is_final: Callable[[Outcome], bool] = lambda _: False
    stale: Sequence[Path] = ()
    """What an attempt leaves that the next must not find."""
    foreign: bool = False
    """It gets Ctrl-C as SIGINT, keeps its own exit code after a stop, and may end sooner on one host than another."""


@dataclass(kw_only=True)
class Monitor:
    workers: Sequence[Worker]
    hosts: Hosts
    deadline: Deadline
    policy: Policy

    _idle: float = 0
    _signalled: float = 0
    _echoing: float = 0
    _warned: bool = False

    def run(self, each_poll: Callable[[Worker, bool], None]) -> Outcome:
        """`each_poll` gets the first worker, and whether any has made progress."""
        last = time.monotonic()
        while True:
            time.sleep(_POLL)
            # Time that this process itself spent frozen, as in a laptop's sleep, is not the workers' stall.
            passed, last = min(time.monotonic() - last, 1), time.monotonic()
            progress = [worker.progressed() for worker in self.workers]
            each_poll(self.workers[0], any(progress))
            self._idle = 0 if any(progress) else self._idle + passed
            if number := self.hosts.stop():
                self.deadline.begin(number)
            self.hosts.tell(idle=self._idle, stop=self.deadline.signal, saved=self.workers[0].heartbeat.is_saved())
            if outcome := self._ended(passed) or self._stopping() or self._stalled():
                return self._excused(nccl_log.with_warnings(outcome, (worker.nccl_log() for worker in self.workers)))

    def _excused(self, outcome: Outcome) -> Outcome:
        """A stop whose checkpoint is whole has lost nothing, whatever becomes of the export."""
        saved = self.workers[0].heartbeat.is_saved() or self.hosts.saved()
        if not (self.deadline.signal and saved and outcome.status == "failed"):
            return outcome
        reason = "stop_timeout was over" if outcome.hung else outcome.message.removesuffix(".")
        console.warn(f"The checkpoint is whole, but the model so far may not have been written: {reason}.")
        return stopped_by(self.deadline.signal)

    def _ended(self, passed: float) -> Outcome | None:
        """In the order in which the causes count."""
        stop = self.deadline.signal
        results = [worker.result() for worker in self.workers]
        exited = [outcome for worker in self.workers if (outcome := worker.outcome())]
        failures = [outcome for outcome in exited if outcome.status == "failed"]
        if stop and any(worker.phase < Phase.JOINING_OTHER_RANKS for worker in self.workers):
            return stopped_by(stop)  # No rank can have begun.
        if own := [failure for failure in failures if not failure.secondary]:
            return own[0]
        # A thread that a task has left running must not keep a finished job alive.
        gone = len(exited) == len(results) or self._idle > _EXIT_SECONDS or stop
        if gone and not failures and all(result and result.status != "failed" for result in results):
            return self._done(results[0] or Outcome())
        if elsewhere := self.hosts.failure():
            # Every host shows its stacks, whichever was the first to call it a stall.
            hangs_too = 0 < 0.9 * self.hosts.settings.stall_timeout < self._idle and self.policy.fails_on_stall()
            return self._stall() if hangs_too else elsewhere
        if not failures:
            return None
        if stop and self._all_in(Phase.JOINING_OTHER_RANKS):
            return stopped_by(stop)  # The stop has ended another host's start-up.
        self._echoing += passed
        return failures[0] if self._echoing > _ECHO_SECONDS else None

    def _done(self, result: Outcome) -> Outcome | None:
        if not self.policy.foreign:
            return stopped_by(self.deadline.signal or result.code - 128) if result.stopped else result
        if result.stopped:
            return result
        # Hosts that share no collective end at their own pace, and host 0 has the run's status to give.
        waits = self.hosts.cluster.is_main and self.hosts.some_run()
        return self.hosts.failure() or (None if waits else result)

    def _stopping(self) -> Outcome | None:
        deadline = self.deadline
        if not deadline.signal:
            return None
        if deadline.impatient:
            return Outcome(
                130, "Stopped at once by a second Ctrl-C. Work since the last checkpoint is lost.", stopped=True
            )
        passed_on = signal.SIGINT if self.policy.foreign and deadline.signal == signal.SIGINT else signal.SIGTERM
        if time.monotonic() - self._signalled > _REPEAT_SIGNAL:
            if not self._signalled:
                # Only a script's worker can know whether anything is saved.
                saving = "" if self.policy.foreign else ": saving the work so far"
                console.say(f"Stopping on {signal.Signals(deadline.signal).name}{saving}.")
            self._signalled = time.monotonic()
            for worker in self.workers:
                if worker.phase >= Phase.JOINING_OTHER_RANKS:
                    worker.send(passed_on)
        if not deadline.left("first step") and self._all_in(Phase.FIRST_STEP):
            return stopped_by(deadline.signal)
        if deadline.left("saving"):
            return None
        if self.policy.foreign:
            return Outcome(
                128 + signal.SIGKILL,
                f"The script did not end within stop_timeout ({deadline.timeout:g} s) of "
                f"{passed_on.name}, so it was killed. Raise stop_timeout if it was still saving.",
            )
        problem = f"The job did not stop within stop_timeout ({deadline.timeout:g} s)."
        return self._hang(problem, "Running it again goes on from its last whole checkpoint.")

    def _stalled(self) -> Outcome | None:
        # A host may wait for another that is busy.
        idle = min([self._idle, *(other.idle for other in self.hosts.others.values() if other.code is None)])
        self._warned &= self._idle > 0
        if not 0 < (limit := self.hosts.settings.stall_timeout) < idle:
            return None
        if self.policy.fails_on_stall():
            return self._stall()
        if not self._warned:
            self._warned = True
            console.write(
                f"Warning: The script has printed nothing, and used no processor or disk, for {limit:g} s. "
                "It is left running. These are its stacks."
            )
            self._show_scripts_stacks()
        return None

    def _show_scripts_stacks(self) -> None:
        for worker in self.workers:
            if worker.phase == Phase.RUNNING_A_SCRIPT:
                worker.send(STALLED)

    def _stall(self) -> Outcome:
        if self.policy.foreign:
            self._show_scripts_stacks()
            time.sleep(_STACKS_SECONDS)
            quiet = f"printed nothing, and used no processor or disk, for {self.hosts.settings.stall_timeout:g} s"
            return Outcome(1, f"The script has {quiet}. If that is as it should be, raise stall_timeout.", hung=True)
        problem = f"No progress for {self.hosts.settings.stall_timeout:g} s."
        return self._hang(problem, "The stacks show where it hangs. If one step is that slow, raise stall_timeout.")

    def _hang(self, problem: str, advice: str) -> Outcome:
        places = " ".join(f"{worker.name} is {worker.where()}." for worker in self.workers[:8])
        return Outcome(1, f"{problem} {places} {advice}", stacks(self.workers), hung=True)

    def _all_in(self, phase: Phase) -> bool:
        return all(worker.phase == phase for worker in self.workers)
