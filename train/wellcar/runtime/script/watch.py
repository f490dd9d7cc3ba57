"""How the watch over a script differs from that over the loop, whose insides we know."""

import signal
from dataclasses import dataclass, field

from wellcar.job import console
from wellcar.runtime.outcome import Outcome
from wellcar.runtime.watch import Watch


@dataclass
class ScriptWatch(Watch):
    leads: bool = field(default=True, kw_only=True)
    _warned: bool = False

    def _ended(self, passed: float) -> Outcome | None:
        outcome = super()._ended(passed)
        if outcome is None or outcome.status == "failed":
            return outcome
        if outcome.stopped:
            return self.workers[0].last_word() or outcome
        # Hosts that share no collective end at their own pace, and host 0 has the run's status to give.
        running = any(word.code is None and not word.lost for word in self.peers.others.values())
        return self.peers.failure() or (None if self.leads and running else outcome)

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
