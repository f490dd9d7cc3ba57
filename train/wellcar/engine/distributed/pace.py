"""Find a rank that holds up the others.

Ranks wait for each other, so a step takes equally long on all of them. What differs is each one's own work: loading
its batch, and its forward pass. A few steps of each round are timed, and the ranks compare at the round's end.
"""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from wellcar.base import console
from wellcar.engine.batches.dataset import RankBatch
from wellcar.engine.distributed.parallel import Parallel

_TIMED_STEPS = 16
# A round is short while some rank is under suspicion.
_ROUND_SECONDS, _SHORT_ROUND_SECONDS = 30, 3
_ROUNDS_IN_A_ROW = 3
# Ranks on CPUs also differ by what shares their cores.
_FACTORS = {"cuda": 1.5, "cpu": 2.0}
_LEAST_SHARE_OF_A_STEP, _LEAST_SECONDS = 0.1, 0.005
_PARTS = {
    "data": ("to load a batch", "Check its host's disk, network and processors."),
    "compute": ("for a forward pass", "Check whether its device is throttled, or shared with another program."),
}


class Work(NamedTuple):
    """A rank's usual step: its seconds, those of its two kinds of own work, and its samples."""

    step: float
    data: float
    compute: float
    samples: float


@dataclass
class _Step:
    """Each mark is a time, or a CUDA event. Events show what the GPU waited for, and the host never waits for them."""

    began: Any
    loaded: Any = None
    ended: Any = None
    samples: int = 0
    forward: list[Any] = field(default_factory=list)
    """Beginnings and ends, in turn."""

    def work(self) -> Work:
        compute = sum(map(_between, self.forward[::2], self.forward[1::2]))
        return Work(_between(self.began, self.ended), _between(self.began, self.loaded), compute, self.samples)


class Pace:
    def __init__(self, parallel: Parallel) -> None:
        self._parallel, self._world = parallel, parallel.world
        # Hooks that come and go would make compiled blocks compile again.
        self._blocks = [] if parallel.task.settings.compile else parallel.blocks
        self._random = random.Random(0)
        self._step: _Step | None = None
        self._timed: list[_Step] = []
        self._streaks: dict[tuple[int, str], int] = {}
        self._named: set[tuple[int, str]] = set()
        self._left = 0
        self._chosen: set[int] = set()
        self._begin_round(_TIMED_STEPS)

    def loading(self) -> None:
        self._step = _Step(self._mark()) if self._left in self._chosen else None

    def loaded(self, share: RankBatch) -> None:
        if self._step:
            self._step.loaded = self._mark()
            self._step.samples = sum(micro_batch.size for micro_batch in share.micro_batches)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Where the ranks meet inside the model, only a sharded block's own work leaves out the wait for others."""
        if not (step := self._step):
            yield
            return

        def mark(*_: Any) -> None:
            step.forward.append(self._mark())

        with contextlib.ExitStack() as hooks:
            for block in self._blocks:
                # These lie inside FSDP's own, which gather the weights.
                hooks.enter_context(block.register_forward_pre_hook(mark))
                hooks.enter_context(block.register_forward_hook(mark, prepend=True))
            if not self._parallel.ranks_meet:
                mark()
                hooks.callback(mark)
            yield

    def stepped(self) -> list[dict[str, Any]]:
        """Every rank must call this after each step. Returns the fields of `slow_rank` for each one newly found."""
        if self._world.size == 1:
            return []
        if self._step:
            self._step.ended = self._mark()
            self._timed.append(self._step)
        self._step, self._left = None, self._left - 1
        return [] if self._left else self._end_round()

    def _begin_round(self, steps: int) -> None:
        self._left = steps
        # At random, since a loader's workers deliver in a rhythm.
        self._chosen = set(self._random.sample(range(1, steps + 1), _TIMED_STEPS) if self._world.size > 1 else ())

    def _end_round(self) -> list[dict[str, Any]]:
        done = list(itertools.takewhile(lambda step: _has_passed(step.ended), self._timed))
        del self._timed[: len(done)]
        ranks = self._world.everyones(usual([step.work() for step in done]) if done else None)
        if None in ranks:
            self._begin_round(_TIMED_STEPS)
            return []
        slow = slower_than_the_rest(ranks, _FACTORS.get(self._world.device.type, _FACTORS["cpu"]))
        self._streaks = {key: self._streaks.get(key, 0) + 1 for key in slow.keys() - self._named}
        found = sorted(key for key, rounds in self._streaks.items() if rounds == _ROUNDS_IN_A_ROW)
        self._named.update(found)
        seconds = _SHORT_ROUND_SECONDS if self._streaks.keys() - self._named else _ROUND_SECONDS
        self._begin_round(max(_TIMED_STEPS, int(seconds / max(1e-4, *(work.step for work in ranks)))))
        for key in found:
            console.warn(slow[key]["message"])
        return [slow[key] for key in found]

    def _mark(self) -> Any:
        if self._world.device.type != "cuda":
            return time.perf_counter()
        event: Any = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._world.device))
        return event


def usual(steps: Sequence[Work]) -> Work:
    """Means without the highest quarter of the values for compute, and the highest eighth for the rest.

    That leaves out a compilation, a save or a busy moment, but not a loader that stalls every few batches.
    """

    def mean(name: str, part: int) -> float:
        values = sorted(getattr(step, name) for step in steps)
        return statistics.fmean(values[: len(values) - len(values) // part])

    return Work(mean("step", 8), mean("data", 8), mean("compute", 4), mean("samples", 8))


def slower_than_the_rest(ranks: Sequence[Work], factor: float) -> dict[tuple[int, str], dict[str, Any]]:
    found = {}
    for (rank, own), part in itertools.product(enumerate(ranks), _PARTS):
        # A rank that is dealt more samples may take that much longer.
        others = statistics.median(
            getattr(other, part) * max(1, own.samples / max(1, other.samples))
            for number, other in enumerate(ranks)
            if number != rank
        )
        seconds = getattr(own, part)
        if seconds > factor * others and seconds - others > max(_LEAST_SECONDS, _LEAST_SHARE_OF_A_STEP * own.step):
            what, advice = _PARTS[part]
            message = (
                f"Rank {rank} holds up the others: it takes {seconds * 1000:,.0f} ms {what}, where they take "
                f"{others * 1000:,.0f} ms, in a step of {own.step * 1000:,.0f} ms. {advice}"
            )
            found[rank, part] = {"rank": rank, "part": part, "seconds": seconds, "others": others, "message": message}
    return found


def _has_passed(mark: Any) -> bool:
    return isinstance(mark, float) or bool(mark.query())


def _between(first: Any, second: Any) -> float:
    return float(second - first if isinstance(first, float) else first.elapsed_time(second) / 1000)
