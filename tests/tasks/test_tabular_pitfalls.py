"""The tabular task warns of tables whose scores would flatter, and of no others."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from support.tables import customers, prepared, save

ROWS = 600
RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(2, ROWS)).round(4)
CLASSES = pd.DataFrame({"x": X, "z": RANDOM.normal(size=ROWS).round(4), "y": np.where(X + NOISE > 0.5, "yes", "no")})
AMOUNTS = CLASSES.assign(y=(10 + X + NOISE).round(3))
YES = CLASSES["y"] == "yes"
SOME = RANDOM.random(ROWS) < 0.15
DAYS = np.datetime64("2024-01-01") + np.arange(ROWS) // 2
WORDS = ["the", "parcel", "came", "late", "and", "was", "quite", "wet"]
REVIEWS = [" ".join(RANDOM.choice(WORDS, 9)) for _ in range(ROWS)]


@pytest.fixture
def warnings(tmp_path, capsys):
    def of(frame, test=None, validation=None, target="y", **settings):
        given = {"train": frame, "test": test, "validation": validation}
        paths = {name: save(rows, tmp_path / f"{name}.csv") for name, rows in given.items() if rows is not None}
        task = prepared(**paths, target=target, **settings)
        list(task.wellcar_describe(task.datasets()))
        return [line.partition("Warning: ")[2] for line in capsys.readouterr().err.splitlines() if "Warning: " in line]

    return of


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_a_real_clean_table_draws_no_warning(warnings, name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    assert warnings(frame.drop(frame.index[::4]), test=frame[::4], target="target") == []


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(customers(ROWS).drop(columns="balance").rename(columns={"plan": "y"}), id="each kind"),
        pytest.param(CLASSES.assign(x=X > 0, z=SOME), id="few distinct rows"),
        pytest.param(CLASSES.assign(x=YES ^ SOME), id="a strong column"),
        pytest.param(CLASSES[["y"]].assign(x=YES), id="the only column"),
        pytest.param(CLASSES.assign(y=np.arange(ROWS) < 5), id="a rare class"),
        pytest.param(CLASSES.sort_values("y"), id="sorted by class"),
        pytest.param(AMOUNTS.assign(paid=np.arange(ROWS) % 50, grid=np.arange(ROWS) % 9), id="names that end in id"),
        pytest.param(AMOUNTS.assign(z=np.where(SOME, 999, 9 + 10 * (np.arange(ROWS) % 9))), id="prices"),
        pytest.param(AMOUNTS.assign(z=np.arange(ROWS) % 30 - 1), id="a scale from -1"),
        pytest.param(AMOUNTS.assign(z=np.minimum(np.exp(8 + 2 * NOISE[::-1]).round(), 99999)), id="a capped tail"),
        pytest.param(AMOUNTS.assign(day=RANDOM.permutation(DAYS)), id="dates in no order"),
    ],
)
def test_what_only_resembles_a_pitfall_draws_no_warning(warnings, frame):
    assert warnings(frame) == []


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(CLASSES.assign(later=np.where(YES, "refunded", "active")), id="a category"),
        pytest.param(CLASSES.assign(later=np.where(YES, 1 + NOISE**2, 0)), id="a number"),
        pytest.param(CLASSES.assign(later=pd.Series(RANDOM.permutation(DAYS)).where(YES)), id="a missing date"),
        pytest.param(AMOUNTS.assign(later=-np.exp(AMOUNTS["y"])), id="the amount on another scale"),
    ],
)
def test_a_column_that_gives_the_target_away_is_named(warnings, frame):
    (warning,) = warnings(frame)
    assert warning.startswith("Column 'later' gives the target away")
    assert warnings(frame, ignore=["later"]) == []


@pytest.mark.parametrize("frame", [CLASSES, AMOUNTS], ids=["classes", "amounts"])
def test_copies_of_training_rows_are_counted(warnings, frame):
    (warning,) = warnings(frame[:400], validation=frame[400:450], test=pd.concat([frame[:50], frame[450:]]))
    assert warning.startswith("About 25% of the test rows are copies of training rows")


def test_duplicates_that_the_split_parts_are_named_unless_they_are_grouped(warnings):
    frame = pd.concat([CLASSES[:100].assign(case=range(100))] * 6)
    (warning,) = warnings(frame, ignore=["case"])
    assert warning.startswith("About 100% of the validation rows are copies")
    assert warnings(frame, group_column="case") == []


@pytest.mark.parametrize("name", ["customer_id", "StoreID", "zip code"])
def test_a_repeating_id_is_named_until_a_setting_says_what_it_is(warnings, name):
    frame = CLASSES.assign(**{name: 10_000 + np.arange(ROWS) % 50 * 37})
    (warning,) = warnings(frame)
    assert f"named like an id: {name!r}" in warning
    for setting in ({"numeric": [name]}, {"categorical": [name]}, {"group_column": name}):
        assert warnings(frame, **setting) == []


@pytest.mark.parametrize(("column", "code"), [("y", "-200"), ("z", "-999"), ("z", "9999")])
def test_a_missing_value_code_is_named_with_the_setting_that_mends_it(warnings, column, code):
    frame = AMOUNTS.assign(**{column: AMOUNTS[column].mask(SOME, int(code))})
    (warning,) = warnings(frame)
    assert warning.startswith(f"{code} looks like a missing-value code in {column!r}")
    assert f"--missing={code}," in warning
    assert warnings(frame, numeric=[column]) == []
    assert not [warning for warning in warnings(frame, missing=[code]) if "left out" not in warning]


@pytest.mark.parametrize(("low", "high", "code"), [(-5, 900, -200), (0, 300, 999), (-5000, 5000, -9999)])
def test_a_common_code_is_named_beside_a_wide_range_unless_the_column_is_called_numeric(warnings, low, high, code):
    frame = AMOUNTS.assign(level=np.where(SOME, code, np.random.default_rng(2).integers(low, high, ROWS)))
    (warning,) = warnings(frame)
    assert warning.startswith(f"{code} looks like a missing-value code in 'level'")
    assert warnings(frame, numeric=["level"]) == []


def test_a_missing_value_code_is_honoured_in_a_typed_file(tmp_path):
    AMOUNTS.assign(z=AMOUNTS["z"].mask(SOME, -200)).to_parquet(tmp_path / "t.parquet")
    assert prepared(tmp_path / "t.parquet", target="y", missing=["-200"]).state["gaps"] == ["z"]


@pytest.mark.parametrize(
    "days",
    [DAYS, DAYS[::-1], np.tile(DAYS[:200], 3), np.tile(DAYS[:600:100], 100)],
    ids=["rising", "falling", "by shop", "few dates by shop"],
)
def test_a_table_in_time_order_is_told_to_split_by_time(warnings, days):
    (warning,) = warnings(AMOUNTS.assign(day=days))
    assert "in time order by 'day'" in warning and "--time_column 'day'" in warning
    assert warnings(AMOUNTS.assign(day=days), time_column="day") == []


def test_test_rows_after_all_of_training_are_named_unless_validation_is_as_late(warnings):
    frame = AMOUNTS.assign(day=DAYS)
    early = frame[:400].sample(frac=1, random_state=0)
    (warning,) = warnings(early, test=frame[500:])
    assert warning.startswith("100% of the test rows lie after training's dates in 'day'")
    assert warnings(early, validation=frame[400:500], test=frame[500:]) == []


def test_free_text_that_is_left_out_points_to_the_text_task(warnings):
    frame = CLASSES.assign(review=REVIEWS, ref=[f"r{row}" for row in range(ROWS)])
    (warning,) = warnings(frame)
    assert "free text in 'review'." in warning and "--task text" in warning
    assert warnings(frame, ignore=["review"]) == []


def test_each_column_has_one_fate_in_the_log_and_in_the_report(tmp_path, capsys):
    frame = CLASSES.assign(ticket=[f"{'PC ' * (row % 4 == 0)}{7919 * row}" for row in range(1, ROWS + 1)])
    task = prepared(save(frame, tmp_path / "t.csv"), target="y", ignore=["z"])
    said = capsys.readouterr().err
    assert "keeps one): 'ticket'" in said and "read as categories" not in said
    (section,) = task.wellcar_describe(task.datasets())
    assert [names for _, names in section["rows"]] == ["'y'", "'x'", "'ticket'", "'z'"]
