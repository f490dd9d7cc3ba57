"""Choose the next trial's settings with Optuna. The study is rebuilt each time, so a resumed sweep needs no state."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from wellcar.settings.sweep import Dimension, Sweep
from wellcar.tuning.ledger import Trial

_REDRAWS = 1000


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
