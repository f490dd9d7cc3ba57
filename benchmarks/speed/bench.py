"""Run contenders as processes of their own, in interleaved rounds, and sum up what they did."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

HERE = Path(__file__).parent
Result = TypeVar("Result")


class Finished(NamedTuple):
    folder: Path
    started: float
    ended: float
    output: str
    megabytes: float
    """With `watch`, the peak of what its processes together held, apart from mapped files."""

    def times(self) -> list[float]:
        """When each step began."""
        return list(json.loads((self.folder / "times.json").read_text()))

    def pace(self) -> float:
        """Steps a second. The first tenth is a warm-up."""
        times = self.times()
        times = times[len(times) // 10 :]
        return (len(times) - 1) / (times[-1] - times[0])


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
        return max(3, round(amount * self.scale))

    @contextlib.contextmanager
    def run(
        self, *command: object, steps: int = 0, expect: int = 0, watch: bool = False, **variables: str
    ) -> Iterator[Finished]:
        """Run to the end in a new folder, which lasts as long as the block."""
        with tempfile.TemporaryDirectory(dir=self.work) as name, tempfile.TemporaryFile("w+") as log:
            shared = {
                "SPEED_STEPS": str(steps),
                "SPEED_TIMES": f"{name}/times.json",
                "SPEED_FASHION": str(self.fashion),
            }
            environ = {**os.environ, **shared, **variables}
            started, peak = time.time(), 0
            with psutil.Popen(list(map(str, command)), cwd=name, env=environ, stdout=log, stderr=log) as process:
                while watch and process.poll() is None:
                    peak = max(peak, _own_memory(process))
                    time.sleep(0.05)
            ended = time.time()
            log.seek(0)
            if process.returncode != expect:
                sys.exit(f"{' '.join(map(str, command))} ended with {process.returncode}:\n{log.read()[-4000:]}")
            yield Finished(Path(name), started, ended, log.read(), peak / 1e6)

    def pace(self, *command: object, steps: int, **variables: str) -> float:
        with self.run(*command, steps=steps, **{"OMP_NUM_THREADS": "1", **variables}) as finished:  # type: ignore[arg-type]
            return finished.pace()

    def interleave(self, contenders: Mapping[str, Callable[[], Result]]) -> dict[str, list[Result]]:
        """Every other round runs backwards, so that a machine which drifts favours none."""
        results: dict[str, list[Result]] = {name: [] for name in contenders}
        for turn in range(self.rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                results[name].append(contenders[name]())
                print(f"round {turn + 1}, {name}: {results[name][-1]}", file=sys.stderr, flush=True)
        return results


def wellcar(**settings: object) -> list[str]:
    return [sys.executable, "-m", "wellcar", "train", *(f"--{name}={value}" for name, value in settings.items())]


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


def _own_memory(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return sum(
            part.rss - part.shared for part in map(psutil.Process.memory_info, [process, *process.children(True)])
        )
    return 0
