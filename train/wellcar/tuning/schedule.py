"""Which trial runs next and with what settings, whether it goes on, and how it ended."""

import json
import math
import shlex
import signal
import time
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from wellcar.base import console
from wellcar.job.job import Job
from wellcar.model.replace import DESCRIPTION
from wellcar.settings.sweep import Dimension, Sweep
from wellcar.supervisor.outcome import Outcome, stopped_by, write_failure
from wellcar.supervisor.stop import Deadline, Interrupted
from wellcar.tuning.trials import Ledger, State, Trial, Trials

# No signal reaches an actor on another host, so the driver asks for a stop with this file in the scratch folder.
STOP_FILE = "stop"
_FAILURES_ALIKE = 3
_REDUCTION = 3
_REDRAWS = 1000


class Schedule:
    def __init__(self, job: Job, sweep: Sweep, ledger: Ledger, runs: Trials, deadline: Deadline) -> None:
        self._job, self._sweep, self._ledger, self._runs = job, sweep, ledger, runs
        self.deadline = deadline
        self._halving = Halving(sweep.settings.grace_epochs)
        self._started: dict[int, float] = {}
        self._begun: set[int] = set()
        self._exhausted = self._worked = False
        self.failures: list[Outcome] = []
        # Where others have worked, a trial that fails as it did before says nothing about the rest.
        self._known_failures = {
            trial.number: trial.message for trial in ledger.trials.values() if trial.state == "failed" and ledger.best()
        }
        for trial in ledger.trials.values():
            if trial.scored:
                self._halving.goes_on(trial)
            if trial.state not in ("unfinished", "failed"):
                runs.catch_up(trial)

    @property
    def running(self) -> int:
        return len(self._started)

    @property
    def hopeless(self) -> bool:
        """One mistake fails every trial, and the rest need not be paid for."""
        alike = len(self.failures) >= _FAILURES_ALIKE and len({item.message for item in self.failures}) == 1
        return alike and not self._worked

    def has_work(self) -> bool:
        unfinished = any(trial.state == "unfinished" for trial in self._ledger.trials.values())
        return unfinished or bool(self._again()) or self._wants_more()

    def start_next(self) -> tuple[Trial, Job] | None:
        if self.deadline.signal or self.hopeless:
            return None
        trial, trials = self._again(), self._ledger.trials
        new = trial is None
        if trial is None and self._wants_more():
            params = propose(self._sweep, trials.values(), int(self._job.identity.settings.get("seed", 0)))
            if params is None:
                self._exhausted = True
                console.say(f"The space holds only {len(trials)} different trials.")
                return self.start_next()
            trial = Trial(len(trials) + 1, params)
        if trial is None:
            return None
        trial.spared |= trial.scored
        trial.state, trial.message = "unfinished", ""
        job = self._runs.open(trial, new)
        self._ledger.write(trial)
        self._started[trial.number] = time.monotonic()
        self._begun.add(trial.number)
        console.say(f"Trial {trial.number} {'starts' if new else 'goes on'}: {as_flags(trial.params)}")
        return trial, job

    def goes_on(self, trial: Trial, point: Mapping[str, Any]) -> bool:
        self._worked = True
        trial.metric, trial.mode, trial.unit = point["metric"], point["mode"], point.get("unit", "epoch")
        trial.note(point["epoch"], point["value"])
        promising = self._halving.goes_on(trial)
        return promising or point["last"] or trial.spared or not self._sweep.settings.stop_early

    def ended(self, trial: Trial, result: Mapping[str, Any]) -> None:
        """`result` is the trial's last. Without an outcome, it is the one that ASHA stopped it for."""
        if "outcome" not in result:
            message = (
                f"Stopped early: after {trial.unit} {trial.curve[-1][0]} its {trial.metric} was not among the best."
            )
            self._end(trial, "stopped early", Outcome(1, message, stopped=True))
            return
        outcome = Outcome(**result["outcome"])
        failure: State = "diverged" if result["diverged"] else "failed"
        states: dict[str, State] = {"finished": "finished", "killed": "unfinished", "failed": failure}
        self._end(trial, states[outcome.status], outcome)

    def died(self, trial: Trial, message: str, details: str) -> None:
        if self.deadline.signal:
            self._end(trial, "unfinished", stopped_by(self.deadline.signal))
        else:
            self._end(trial, "failed", Outcome(1, console.safe(message), console.safe(details)))

    def heed_signals(self) -> None:
        if self.deadline.signal and not (request := self._job.scratch / STOP_FILE).exists():
            console.say(f"Stopping on {signal.Signals(self.deadline.signal).name}: saving the running trials.")
            request.touch()
        if self.deadline.left("trials") == 0:
            raise Interrupted

    def abandon(self) -> None:
        """Give a true status to the trials that are still running as the sweep ends."""
        for number in list(self._started):
            self._end(self._ledger.trials[number], "unfinished", stopped_by(self.deadline.signal or signal.SIGTERM))

    def _wants_more(self) -> bool:
        return len(self._ledger.trials) < self._sweep.settings.trials and not self._exhausted

    def _again(self) -> Trial | None:
        """A trial that an earlier start of the sweep left undone, or at the very end the best, if it has no model."""
        for trial in self._ledger.trials.values():
            if trial.state in ("unfinished", "failed") and trial.number not in self._begun:
                return trial
        best = self._ledger.best()
        if self._started or self._wants_more() or not best:
            return None
        # The trial that beat it may have diverged since, or this may be a new machine.
        saved = (self._job.folders.output / best.folder / "model" / DESCRIPTION).exists()
        return best if best.state == "stopped early" or not saved else None

    def _end(self, trial: Trial, state: State, outcome: Outcome) -> None:
        trial.state, trial.message = state, outcome.message
        trial.seconds += time.monotonic() - self._started.pop(trial.number)
        if state == "failed" and self._known_failures.get(trial.number) != outcome.message:
            self.failures.append(outcome)
        failure = self._job.folders.output / trial.folder / "failure"
        failure.unlink(missing_ok=True)
        if outcome.status == "failed":
            write_failure(outcome, failure)
        self._runs.close(trial, outcome, self.deadline.left("trackers"))
        self._ledger.write(trial)
        if trial.scored:
            length = f"{trial.curve[-1][0]} {trial.unit}{'s' * (trial.curve[-1][0] > 1)}"
            console.say(f"Trial {trial.number} {state}: {trial.metric} {trial.value:.4g} in {length}.")
        else:
            console.say(f"Trial {trial.number} {state}: {outcome.message}")
        if trial.scored and (best := self._ledger.best()):
            done = sum(item.scored for item in self._ledger.trials.values())
            self._ledger.journal.append("metrics", step=done, scope="user", values={f"best_{best.metric}": best.value})


def as_flags(params: Mapping[str, Any]) -> str:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in params.items()}
    return " ".join(f"--{name} {shlex.quote(text)}" for name, text in texts.items())


class Halving:
    """Asynchronous successive halving (ASHA). It goes by trials' numbers, so a resumed sweep can replay its ledger."""

    def __init__(self, grace_epochs: int) -> None:
        self._grace_epochs = grace_epochs
        self._rungs: dict[int, dict[int, float]] = {}
        """For 1, 3, 9... times the grace, the cost of each trial that has come so far."""

    def goes_on(self, trial: Trial) -> bool:
        """Whether it is in the best third at the last rung that it has newly reached, judged by its best epoch."""
        promising, rung = True, self._grace_epochs
        while reached := [epoch for epoch, _ in trial.curve if epoch >= rung]:
            costs, cost = self._rungs.setdefault(rung, {}), trial.cost(reached[0])
            if trial.number not in costs:
                promising = not costs or cost <= float(np.percentile(list(costs.values()), 100 / _REDUCTION))
                promising |= reached[0] < trial.curve[-1][0]  # It went on from there before it was resumed.
                costs[trial.number] = cost
            rung *= _REDUCTION
        return promising


def propose(sweep: Sweep, trials: Collection[Trial], seed: int) -> dict[str, Any] | None:
    """Settings that no trial has had, or None if a finite space has been used up."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space, states = sweep.space, optuna.trial.TrialState
    if len(trials) >= _size(space):
        return None
    distributions = {name: _distribution(dimension) for name, dimension in space.items()}
    seed = (seed * 100_003 + len(trials)) % 2**32
    # Optuna's default of ten random trials would leave a small sweep nothing to learn from them.
    random_trials = min(10, max(3, sweep.settings.trials // 3))
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials))
    for trial in trials:
        # A failure says nothing of the settings, but divergence does.
        if trial.scored or trial.state == "diverged":
            point = {name: _encoded(space[name], value) for name, value in trial.params.items()}
            cost = trial.cost() if trial.scored else math.inf
            study.add_trial(
                optuna.trial.create_trial(state=states.COMPLETE, value=cost, params=point, distributions=distributions)
            )
    tried = [trial.params for trial in trials]
    random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    for source in (study, *[random] * _REDRAWS):
        params = {name: _decoded(space[name], value) for name, value in source.ask(distributions).params.items()}
        if params not in tried:
            return params
    return None


def _size(space: Mapping[str, Dimension]) -> float:
    def count(item: Dimension) -> float:
        if item.kind == "choice":
            return len(item.values)
        return item.values[1] - item.values[0] + 1 if item.kind.endswith("int") else math.inf

    return math.prod(map(count, space.values()))


def _distribution(dimension: Dimension) -> Any:
    from optuna import distributions

    if dimension.kind == "choice":
        # By position, since Optuna's choices cannot be lists.
        return distributions.CategoricalDistribution(range(len(dimension.values)))
    kind = distributions.IntDistribution if dimension.kind.endswith("int") else distributions.FloatDistribution
    return kind(*dimension.values, log=dimension.kind.startswith("log"))


def _encoded(dimension: Dimension, value: Any) -> Any:
    return dimension.values.index(value) if dimension.kind == "choice" else value


def _decoded(dimension: Dimension, value: Any) -> Any:
    if dimension.kind == "choice":
        return dimension.values[value]
    if dimension.kind.endswith("int"):
        return value
    # Few digits, so that what a table shows is the value itself. A narrow range needs more of them.
    low, high = dimension.values
    digits = 4 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(max(float(f"{value:.{digits}g}"), low), high)
