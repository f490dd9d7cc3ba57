"""What the tabular task takes from a date, and what becomes of dates that training did not reach."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from support.jobs import read_json, wellcar
from support.tables import prepared, save
from wellcar import load
from wellcar.tasks.tabular.dates import use_of

ROWS = 1500
WITHIN = "the time within training's range"


def dated(days, effect):
    random = np.random.default_rng(0)
    day, x = np.arange(ROWS) * days // ROWS, random.normal(size=ROWS)
    y = x + effect(day) + random.normal(0, 0.3, ROWS)
    return pd.DataFrame({"date": np.datetime64("2020-03-01") + day, "x": x.round(3), "y": y.round(3)})


def season(day):
    return 2 * np.sin(day / 365.25 * 2 * np.pi)


def uses(task):
    return {use_of(number) for number in task.state["numbers"] if number["part"]}


def predictions(task, *dates):
    torch.manual_seed(0)
    with torch.no_grad():
        return task.predict(task.model().eval(), pa.table({"date": dates, "x": [0.5] * len(dates)}))["prediction"]


@pytest.mark.parametrize(
    ("days", "effect", "expected"),
    [
        pytest.param(300, lambda day: 0 * day, set(), id="no effect"),
        pytest.param(300, lambda day: day / 100, {"the trend"}, id="a trend"),
        pytest.param(300, lambda day: 2.0 * (day > 100), {"the latest level"}, id="a step"),
        pytest.param(300, lambda day: 1.0 * (day % 75 > 62), set(), id="spells that pass"),
        pytest.param(900, season, {"day of year"}, id="two years of seasons"),
        pytest.param(450, season, {"day of year"}, id="one year of seasons"),
        pytest.param(450, lambda day: day / 100, {"the trend"}, id="one year of a trend"),
        pytest.param(450, lambda day: season(day + 90), {"day of year"}, id="one year from its peak"),
        pytest.param(450, lambda day: 2.0 * (day > 150), {"the latest level"}, id="one year with a step"),
        pytest.param(600, lambda day: 0 * day, set(), id="too few years to trust"),
    ],
)
def test_only_what_carries_forward_is_taken_from_the_time_column(tmp_path, days, effect, expected):
    task = prepared(save(dated(days, effect), tmp_path / "t.csv"), target="y", time_column="date")
    assert uses(task) - {"day of month"} == {"weekday"} | expected


def test_an_hour_is_taken_only_from_dates_that_have_one(tmp_path):
    frame = dated(10, lambda day: 0 * day).assign(date=pd.date_range("2024-01-01", periods=ROWS, freq="10min"))
    assert "hour" in uses(prepared(save(frame, tmp_path / "t.csv"), target="y"))


def test_dates_outside_trainings_range_all_predict_alike_when_nothing_carries_forward(tmp_path):
    task = prepared(save(dated(300, lambda day: 0 * day), tmp_path / "t.csv"), target="y")
    assert uses(task) == {"weekday", WITHIN} and task.state["model_format"] == 2
    # Mondays.
    within, *outside = predictions(task, "2020-06-01", "1990-01-01", "2021-03-01", "2120-01-01")
    assert outside == pytest.approx([outside[0]] * 3) and within != pytest.approx(outside[0])


def test_the_time_fades_beyond_trainings_range_with_no_cliff_and_predict_says_so(tmp_path, capsys):
    years = np.datetime64("1960") + np.arange(ROWS) % 40
    task = prepared(save(dated(1, lambda day: 0 * day).assign(date=years), tmp_path / "t.csv"), target="y")
    assert uses(task) == {WITHIN}
    last, just_after = predictions(task, "1999-01-01", "1999-01-02")
    assert "outside training's range" not in capsys.readouterr().err
    (far,) = predictions(task, "2030-01-01")
    assert "'date' has dates outside training's range" in capsys.readouterr().err
    assert abs(just_after - last) < abs(far - last) / 20


def test_a_date_that_is_named_as_numeric_is_a_number_like_any_other(tmp_path):
    task = prepared(save(dated(300, lambda day: 0 * day), tmp_path / "t.csv"), target="y", numeric=["date"])
    assert uses(task) == {"the time"}
    first, second = predictions(task, "2021-03-01", "2021-05-03")
    assert first != pytest.approx(second)


def test_the_time_between_two_dates_is_learned_and_holds_in_later_years(tmp_path):
    frame, random = dated(300, lambda day: 0 * day), np.random.default_rng(1)
    wait = random.integers(0, 60, ROWS)
    frame = frame.assign(arrival=frame["date"] + pd.to_timedelta(wait, "D"), y=frame["y"] + wait / 10)
    frame["born"] = np.datetime64("1950-01-01") + random.integers(0, 20_000, ROWS)
    path = save(frame, tmp_path / "t.csv")
    assert {use for use in uses(prepared(path, target="y")) if "since" in use} == {"the time since 'date'"}
    wellcar("train", cwd=tmp_path, train=path, output_dir="out", trackers="none", target="y", epochs=20)
    later = frame.assign(**{name: frame[name] + pd.Timedelta(weeks=260) for name in ("date", "arrival")})
    errors = np.array(load(tmp_path / "out" / "model").predict(later)["prediction"]) - frame["y"]
    # The noise is 0.3, and the wait adds 1.7.
    assert np.sqrt((errors**2).mean()) < 0.5


def test_a_warm_start_learns_from_dates_that_the_first_run_did_not_reach(tmp_path):
    frame = dated(300, lambda day: 3.0 * (day > 225))
    shared = {"cwd": tmp_path, "trackers": "none", "target": "y", "epochs": 40}
    wellcar("train", train=save(frame[:750], tmp_path / "a.csv"), output_dir="a", **shared)
    wellcar("train", train=save(frame[750:], tmp_path / "b.csv"), output_dir="b", init_from="a", **shared)
    # Without the date it would be 1.5.
    assert read_json(tmp_path / "b" / "metrics.json")["val_rmse"] < 0.9


def test_a_trend_goes_on_for_as_long_again_as_training_lasted(tmp_path):
    task = prepared(save(dated(300, lambda day: day / 100), tmp_path / "t.csv"), target="y")
    soon, later, far, farther = predictions(task, "2021-01-04", "2021-08-02", "2022-01-03", "2120-01-01")
    assert soon != pytest.approx(later) and later != pytest.approx(far) and far == pytest.approx(farther)


def test_a_state_without_the_rules_keys_is_read_as_it_always_was(tmp_path):
    task = prepared(save(dated(300, lambda day: 0 * day), tmp_path / "t.csv"), target="y")
    for number in task.state["numbers"]:
        number.pop("known", None)
    first, second = predictions(task, "2021-01-04", "2021-03-01")
    assert first != pytest.approx(second)


def test_that_a_date_is_missing_is_kept_apart_from_its_being_out_of_range(tmp_path):
    frame = dated(1, lambda day: 0 * day)
    months = pd.Series(np.datetime64("2020-01") + np.arange(ROWS) % 12)
    task = prepared(save(frame.assign(date=months.where(frame["x"] > 0)), tmp_path / "t.csv"), target="y")
    assert uses(task) == {"whether it is missing", WITHIN}
    missing, late = predictions(task, None, "2030-01-01")
    assert missing != pytest.approx(late)


def test_a_short_series_with_no_other_column_is_not_refused(tmp_path):
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=24, freq="MS"), "y": np.arange(24) + 0.5})
    assert list(prepared(save(frame, tmp_path / "t.csv"), target="y", time_column="date").state["kinds"]) == ["date"]


def test_a_trend_and_a_weekly_cycle_are_predicted_beyond_trainings_dates(tmp_path):
    frame = dated(500, lambda day: day / 100 + 2.0 * (day % 7 >= 5))
    paths = {"train": save(frame[:1200], tmp_path / "train.csv"), "test": save(frame[1200:], tmp_path / "test.csv")}
    wellcar("train", cwd=tmp_path, output_dir="out", trackers="none", target="y", epochs=20, **paths)
    rmse = read_json(tmp_path / "out" / "metrics.json")["test_rmse"]
    # The noise is 0.3. Holding the trend at its last value would give 0.65, and missing the cycle 0.95.
    assert rmse < 0.5
    errors = np.array(load(tmp_path / "out" / "model").predict(frame[1200:])["prediction"]) - frame["y"][1200:]
    assert np.sqrt((errors**2).mean()) == pytest.approx(rmse, rel=1e-4)
