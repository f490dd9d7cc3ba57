"""One training inside a script: when it is saved, how it answers a stop, and what it gets back at the next start."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from wellcar.engine import randomness
from wellcar.engine.distributed.world import Votes, World
from wellcar.engine.every import Every
from wellcar.script.resume.digests import checksum, digest
from wellcar.script.resume.joining import say, will_not_resume
from wellcar.script.resume.packing import Packed
from wellcar.script.resume.plan import ENDED, SIGNALLED, STOP, WEIGHTS, Mailbox, Plan
from wellcar.script.resume.position import Position
from wellcar.script.resume.saver import CannotSave, Saved, Saver, Subject

_LOOK_SECONDS = 0.1
# Less work than this is cheaper to do again than to save at a training's end.
_WORTH_SAVING_SECONDS = 30
# A stop waits for an evaluation that is this short.
_SHORT_EVALUATION_SECONDS = 1


@dataclass
class _Evaluation:
    own: Packed
    weights: list[int]
    votes_left: float


class Training:
    """Every rank makes the same calls."""

    def __init__(self, plan: Plan, world: World, subject: Subject, answers_stops: bool = True) -> None:
        """Unless it `answers_stops`, the signal goes straight to the script."""
        self.world, self.position = world, Position(world.device)
        self._plan, self._subject, self._answers_stops = plan, subject, answers_stops
        self._mailbox, self._votes = Mailbox(plan.mailbox), Votes(world)
        self._every, self._saver = Every(*plan.every), Saver(plan, world, subject, self.position)
        self._saving = True
        self._step = self._saved_step = self._resumed_step = 0
        self._stored_at = self._looked_at = time.monotonic()
        self._evaluation: _Evaluation | None = None
        self._evaluation_seconds = math.inf

    def find(self, name: str, kind: object, details: object) -> Saved | None:
        """Its newest checkpoint. `kind` must be equal for that to be its own, and `details` tell it from others."""
        start = digest(self._checksums(), randomness.capture(), self.position.first_batch, details)
        try:
            saved = self._saver.find(digest(kind, self.world.size), start)
        except CannotSave as reason:
            will_not_resume(str(reason))
            self._saving = False
            return None
        self._step = self._saved_step = self._resumed_step = saved.step if saved else 0
        if saved:
            say(f"Resuming {name} from step {saved.step}.")
        elif not self._plan.proof:
            steps, seconds = self._plan.every
            when = f"every {steps} steps" if steps else f"every {seconds:g} s"
            stops = ", and at a stop" if self._answers_stops else ". A stop goes straight to the script's own handler"
            say(f"Saving {name} {when}{stops}.")
        self._every.restart()
        return saved

    def skip(self, saved: Saved, batches: Iterator[Any] | None) -> None:
        """Bring the data and the random numbers to where they were. `batches` is None if the epoch had none left."""
        if self.world.any(saved.position["first_batch"] != self.position.first_batch)[0]:
            say(
                "Warning: This epoch's first batch is not what it was before, so the weights will not equal those of "
                "an undisturbed run. Persistent data workers, unsorted files and unseeded generators can cause that."
            )
        if batches is None:
            self.position.end_epoch(saved.position)
        else:
            self.position.skip(saved.position, batches, lambda: self._stop_asked() and self._end())
        randomness.restore(saved.random, self.world.device)
        self._every.restart()

    def begin(self) -> None:
        """From here on, a stop waits for a checkpoint."""
        self._looked_at = 0
        if self._answers_stops and self._saving:
            self._mailbox.hold()

    def reached(self, step: int, last: bool = False) -> None:
        """A point at which the state is whole. `last` says that no step follows."""
        self._step = step
        if not self._saving:
            return
        if self._plan.proof:
            self._prove(*self._plan.proof, last)
            return
        now = time.monotonic()
        by_step = self._every.by_step(step)
        due = self._saver.due(now, self._every.by_time(now)) and not by_step
        stop, due = self._votes.cast(self._stop_asked(), due)
        for_store = by_step
        if last:
            # A vote that is still on its way would come too late.
            worthwhile = now - self._stored_at > _WORTH_SAVING_SECONDS and self.world.is_main
            stop, for_store = self.world.any(stop or self._mailbox.has(STOP), by_step or worthwhile)
        if stop or (step > self._saved_step and (due or for_store)):
            # A script's own handler may have ended the training early, and that must not be stored as its end.
            self._save(self.world.any(stop or self._mailbox.has(STOP))[0], for_store=for_store, last=last and for_store)

    @contextlib.contextmanager
    def evaluating(self, batches: float) -> Iterator[None]:
        """Straight after `reached`. A stop in here saves the state from before it, and the next start evaluates again.

        Ranks may have different numbers of `batches`, and can vote only while all have some.
        """
        if self._saving and self._answers_stops and not self._plan.proof:
            counts, seconds = zip(*self.world.everyones((batches, self._evaluation_seconds)), strict=True)
            if max(seconds) > _SHORT_EVALUATION_SECONDS:
                with self._giving_up():
                    self._evaluation = _Evaluation(self._saver.own(), self._checksums(), min(counts))
        began = time.monotonic()
        try:
            yield
        finally:
            self._evaluation, self._evaluation_seconds = None, time.monotonic() - began

    def evaluating_a_batch(self) -> None:
        if not (evaluation := self._evaluation) or evaluation.votes_left < 1:
            return
        evaluation.votes_left -= 1
        if self.world.any(self._stop_asked())[0]:
            self._evaluation = None
            # An average of the weights may have been swapped in. Then the stop waits for the next step.
            if not self.world.any(self._checksums() != evaluation.weights)[0]:
                self._save(stop=True, own=evaluation.own)

    def pause(self) -> None:
        """The script is outside its loop, so a stop has nothing to wait for but a write that is under way."""
        self._saver.wait()
        self._mailbox.release()

    def finish(self) -> None:
        self._votes.collect()
        if not self._mailbox.has(STOP):
            self._saver.finish()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
            self.finish()
        finally:
            self.pause()

    def _save(self, stop: bool, own: Packed | None = None, for_store: bool = False, last: bool = False) -> None:
        if stop and not self._answers_stops:
            self._saving = False
            return
        if stop or for_store or not self._saver.is_local_only:
            self._stored_at = time.monotonic()
            self._every.restart()
        with self._giving_up():
            self._saver.save(self._step, own or self._saver.own(), for_store, last=stop or last)
        self._saved_step = self._step
        if stop:
            self._saver.announce(self._step)
            self._end()

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except CannotSave as reason:
            say(f"Warning: This training is not saved from here on: {reason}.")
            self._saving = False
            self.pause()

    def _stop_asked(self) -> bool:
        if (now := time.monotonic()) - self._looked_at < _LOOK_SECONDS:
            return False
        asked = self._mailbox.has(STOP)
        self._looked_at = 0 if asked else now
        return asked

    def _end(self) -> NoReturn:
        """The launchers get their signal first, or a shell would go on to its next command."""
        self._saving = False
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._mailbox.post(ENDED)
        self._mailbox.release()
        while not self._mailbox.has(SIGNALLED) and self._mailbox.folder.exists():
            time.sleep(_LOOK_SECONDS)
        number = int(self._mailbox.read(STOP) or signal.SIGTERM)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _prove(self, save_at: int, compare_at: int, last: bool) -> None:
        if not self._saved_step and (self._step >= save_at or last):
            with self._giving_up():
                self._saver.save(self._step, self._saver.own())
                self._saver.announce(self._step)
            self._saved_step = self._step
        if self._step >= compare_at or last:
            if self.world.is_main:
                self._mailbox.post(WEIGHTS, f"{self._resumed_step} {self._step} {digest(self._checksums())}")
            self.world.barrier()
            self._mailbox.post(STOP, str(signal.SIGTERM.value))
            self._end()

    def _checksums(self) -> list[int]:
        return [checksum(weight) for weight in self._subject.weights()]
