import pytest

from wellcar.base.errors import UserError
from wellcar.settings.sweep import SweepSettings, check_space, read_sweep
from wellcar.tasks.tabular.settings import TabularSettings
from wellcar.tuning.cluster import share_out
from wellcar.tuning.schedule import propose
from wellcar.tuning.trials import Trial


def search(space, count, cost=lambda params: 0, seed=0):
    sweep, trials = read_sweep({"space": space, "trials": count}), []
    while len(trials) < count and (params := propose(sweep, trials, seed)):
        value = cost(params)
        state, curve = ("diverged", []) if value is None else ("finished", [(1, value)])
        trials.append(Trial(len(trials) + 1, params, state=state, curve=curve))
    return [trial.params for trial in trials]


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        (None, "needs a search space"),
        ({"space": {"lr": [1]}, "trails": 3}, "Did you mean 'trials'?"),
        ({"space": {"lr": [1]}, "trials": 0}, "trials cannot be 0"),
        ({"space": {"lr": 0.1}}, "give a list of choices"),
        ({"space": {"lr": []}}, "give a list of choices"),
        ({"space": {"lr": {"normal": [0, 1]}}}, "The ranges are"),
        ({"space": {"lr": {"uniform": [1, 0.1]}}}, "the lower first"),
        ({"space": {"lr": {"uniform": ["a", 1]}}}, "takes two numbers"),
        ({"space": {"bins": {"randint": [1.5, 4]}}}, "two whole numbers"),
        ({"space": {"batch_size": {"uniform": [8, 64]}}}, "Use randint"),
        ({"space": {"output_dir": ["a", "b"]}}, "all trials must share"),
        ({"space": {"learning_rate": [0.1]}}, "Did you mean 'lr'?"),
        ({"space": {"optimizer": ["adam", "adamm"]}}, "optimizer cannot be 'adamm'"),
        ({"space": {"dropout": {"uniform": [0, 1]}}}, "dropout cannot be 1.0"),
    ],
)
def test_a_mistake_in_the_section_is_named(section, cause):
    with pytest.raises(UserError) as raised:
        check_space(read_sweep(section), TabularSettings, {}, ())
    assert cause in str(raised.value)


def test_a_finite_space_is_tried_once_through():
    tried = search({"hidden": [[8], [8, 8], [8]], "Batch-Size": {"randint": [2, 5]}}, 20)
    assert sorted((item["hidden"], item["batch_size"]) for item in tried) == [
        (hidden, size) for hidden in ([8], [8, 8]) for size in (2, 3, 4)
    ]


def test_draws_follow_from_the_seed_and_stay_in_a_narrow_range():
    space = {"momentum": {"uniform": [0.99991, 0.99992]}}
    tried = search(space, 6)
    assert len(tried) == 6
    assert all(0.99991 <= item["momentum"] <= 0.99992 for item in tried)
    assert tried == search(space, 6) != search(space, 6, seed=1)


def test_the_search_closes_in_on_low_costs_and_away_from_divergence():
    tried = search({"x": {"uniform": [0, 10]}}, 40, lambda params: None if params["x"] > 5 else abs(params["x"] - 2))
    # Of these 20, random draws would put 4 near the best, and 10 where it diverges.
    assert sum(1 < item["x"] < 3 for item in tried[20:]) >= 8
    assert sum(item["x"] > 5 for item in tried[20:]) <= 4


@pytest.mark.parametrize(
    ("given", "nodes", "expected"),
    [
        ({}, [{"CPU": 32}], (8, 4, 0)),
        ({"parallel": 2}, [{"CPU": 8}], (2, 4, 0)),
        ({}, [{"CPU": 48, "GPU": 4}], (4, 12, 1)),
        ({"gpus_per_trial": 0.5}, [{"CPU": 8, "GPU": 1}], (2, 4, 0.5)),
        ({"address": "auto"}, [{"CPU": 2}, {"CPU": 4, "GPU": 1}, {"CPU": 16, "GPU": 2}], (3, 4, 1)),
        ({"address": "auto", "parallel": 3, "gpus_per_trial": 1}, [{}], (3, 1, 1)),
    ],
)
def test_trials_share_out_the_machines(given, nodes, expected):
    room = share_out(SweepSettings(space={}, **given), nodes, False, {})
    assert (room.slots, room.cpus, room.gpus) == expected


def test_a_trial_that_fits_nowhere_is_refused_rather_than_queued_for_ever():
    with pytest.raises(UserError, match="no machine has that"):
        share_out(SweepSettings(space={}, gpus_per_trial=1), [{"CPU": 4}], False, {})
