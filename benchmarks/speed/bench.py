"""Measure in interleaved rounds, and sum up."""

import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from race import race
from running import Contender, Running

HERE = Path(__file__).parent
Result = TypeVar("Result")


@dataclass(frozen=True)
class Verdict:
    measure: str
    values: Sequence[float]
    """One for each round."""
    target: float
    at_least: bool
    unit: str = ""

    @property
    def met(self) -> bool:
        middle = statistics.median(self.values)
        return middle >= self.target if self.at_least else middle <= self.target

    def row(self) -> str:
        target = f"{'at least' if self.at_least else 'at most'} {self.target:.3g}{self.unit}"
        return (
            f"| {self.measure} | {spread(self.values, 2, self.unit)} | {target} | {'met' if self.met else 'MISSED'} |"
        )


@dataclass(frozen=True)
class Bench:
    work: Path
    fashion: Path
    peers: str
    """The Python that has the other trainers."""
    rounds: int
    scale: float

    def scaled(self, amount: int) -> int:
        return max(1, round(amount * self.scale))

    @contextlib.contextmanager
    def run(self, contender: Contender, expect: int = 0, watch: bool = False) -> Iterator[Running]:
        """Run to the end in a new folder, which lasts as long as the block."""
        with Running(contender, self.work) as running:
            running.start().finish(expect, watch)
            yield running

    def race(self, contenders: Mapping[str, Contender]) -> dict[str, list[float]]:
        """Each one's steps a second in each round."""
        results: dict[str, list[float]] = {}
        for turn in range(self.rounds):
            for name, pace in race(contenders, self.work).items():
                results.setdefault(name, []).append(pace)
                print(f"round {turn + 1}, {name}: {pace}", file=sys.stderr, flush=True)
        return results

    def interleave(self, contenders: Mapping[str, Callable[[], Result]]) -> dict[str, list[Result]]:
        """Every other round runs backwards, so that a machine which drifts favours none."""
        results: dict[str, list[Result]] = {name: [] for name in contenders}
        for turn in range(self.rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                results[name].append(contenders[name]())
                print(f"round {turn + 1}, {name}: {results[name][-1]}", file=sys.stderr, flush=True)
        return results


def wellcar(**settings: object) -> Contender:
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return Contender([sys.executable, "-m", "wellcar", "train", *flags], int(str(settings.get("max_steps", 0))))


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Within each round."""
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def spread(values: Sequence[float], digits: int, unit: str = "") -> str:
    middle, low, high = (f"{value:,.{digits}f}" for value in (statistics.median(values), min(values), max(values)))
    return f"{middle}{unit} ({low} to {high})"


def show(results: Mapping[str, Sequence[float]], what: str, unit: str, digits: int) -> None:
    """A table, with each row's ratio to the first."""
    first = next(iter(results.values()))
    print(f"| {what} | {unit} | ratio |\n|---|---|---|")
    for name, values in results.items():
        print(f"| {name} | {spread(values, digits)} | {spread(ratios(values, first), 2)} |")
    print(flush=True)
