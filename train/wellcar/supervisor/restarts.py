"""Start a program's workers again after a fault, for as long as that gets the job further."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

from wellcar.base import console
from wellcar.base.heartbeat import Phase
from wellcar.supervisor.clock import Clock
from wellcar.supervisor.hosts import Hosts
from wellcar.supervisor.outcome import Outcome, report_fault
from wellcar.supervisor.stop import Deadline
from wellcar.supervisor.supervise import Attempt, Program, gather, run_workers
from wellcar.supervisor.workers import Worker


class Restarts:
    """Host 0 keeps the count. The others go along, unless they know that a fault of theirs will last."""

    def __init__(self, program: Program, hosts: Hosts, deadline: Deadline, scratch: Path, clock: Clock) -> None:
        self._program, self._hosts, self._deadline, self._scratch = program, hosts, deadline, scratch
        self._clock, self._limit = clock, hosts.settings.wellcar_restarts
        self._staged = set(scratch.iterdir())
        self._faults: list[Outcome] = []
        """Those since the job last got further."""
        self._furthest: tuple[int, ...] | None = None
        self._prepared = self._stepped = self._recovering = False

    def run(self, on_restart: Callable[[str], None]) -> Outcome:
        """`on_restart` is told the cause. Raises Interrupted if a stop comes while no worker runs."""
        if failure := gather(self._program, self._hosts, self._deadline):
            return failure
        count = 0
        while True:
            attempt = run_workers(self._program, self._hosts, self._deadline, self._scratch, self._watch, count)
            if ending := self._ending(attempt):
                return ending
            fault, count, self._recovering = attempt.outcome, count + 1, True
            self._clock.fault()
            report_fault(fault)
            attempt.wait_until_gone(lambda: not self._deadline.signal)
            self._tidy()
            self._hosts.start_again(fault.message)
            if failure := gather(self._program, self._hosts, self._deadline):
                return self._without_peer(failure)
            tally = f": restart {len(self._faults)} of {self._limit} without getting further"
            console.say(f"Starting again{tally if self._hosts.cluster.is_main else ', with all hosts'}.", any_rank=True)
            on_restart(fault.message)

    def _watch(self, first: Worker, progressed: bool) -> None:
        # A script that has been started again is still recovering until its trainer is back.
        self._recovering = self._recovering and self._program.policy.progress(first.step) is None
        self._clock.see(Phase.STARTING if self._recovering else first.phase, first.step, progressed)

    def _ending(self, attempt: Attempt) -> Outcome | None:
        """None if the workers are to start again."""
        outcome, policy = attempt.outcome, self._program.policy
        if (allowed := attempt.workers[0].heartbeat.allowed_restarts()) is not None:
            self._limit = allowed
        if outcome.status != "failed" or outcome.lasting or outcome.code == 2 or not self._limit:
            return outcome
        self._prepared |= attempt.phase > Phase.BUILDING_THE_MODEL
        self._stepped |= attempt.stepped
        # Code that raises before it has taken one step is most likely wrong, and should say so at once.
        if self._deadline.signal or policy.is_final(outcome) or (outcome.raised and not self._stepped):
            return outcome
        reached = policy.progress(attempt.step)
        if reached is not None and (self._furthest is None or reached > self._furthest):
            self._faults, self._furthest = [], reached
        self._faults.append(outcome)
        if not self._hosts.cluster.is_main:
            return None
        if self._furthest is None:
            return outcome
        return self._first_cause() if len(self._faults) > self._limit else None

    def _first_cause(self) -> Outcome:
        first, count = self._faults[0], len(self._faults) - 1
        if not count:
            return dataclasses.replace(first, shown=True)
        if (last := self._faults[-1]).message != first.message:
            report_fault(last)
        tries = f"The job was started again {count} time{'s' * (count > 1)}, and got no further."
        return _adding(dataclasses.replace(first, shown=True), tries)

    def _without_peer(self, failure: Outcome) -> Outcome:
        """Another host has ended, or has not come back."""
        first = self._first_cause()
        return failure if failure.code == 2 or first.message.startswith("Lost a peer") else first

    def _tidy(self) -> None:
        """Prepared data stays, unless it may be only half written."""
        stale = set(self._program.policy.stale)
        for path in stale if self._prepared else stale | (set(self._scratch.iterdir()) - self._staged):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def _adding(outcome: Outcome, sentence: str) -> Outcome:
    first, newline, rest = outcome.message.partition("\n")
    return dataclasses.replace(outcome, message=f"{first.removesuffix('.')}. {sentence}{newline}{rest}")
