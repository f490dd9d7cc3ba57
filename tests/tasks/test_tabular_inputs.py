"""What the tabular task makes of a table, without training."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from support.tables import customers, encoded, prepared, save
from wellcar.base.errors import UserError
from wellcar.data.tables import delimited
from wellcar.data.tables.reader import read_body

FRAME = customers()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(save(FRAME, tmp_path_factory.mktemp("clean") / "t.csv"), target="plan")


def with_balance(spell):
    return FRAME.assign(balance=FRAME["balance"].map(spell, na_action="ignore"))


def spark(path):
    frame = with_balance(lambda value: Decimal(f"{value:.2f}")).assign(joined=FRAME["joined"].dt.tz_localize("UTC"))
    path.mkdir()
    frame[:25].to_parquet(path / "part-0.snappy.parquet")
    frame[25:].iloc[:, ::-1].to_parquet(path / "part-1.snappy.parquet", use_deprecated_int96_timestamps=True)
    (path / "_SUCCESS").touch()


FORMS = {
    "a folder.d": lambda path: save(FRAME, path / "any name.csv"),
    "german.csv": lambda path: save(FRAME, path, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="cp1252"),
    "american.csv": lambda path: save(with_balance("${:,.2f}".format), path, date_format="%m/%d/%Y", na_rep="N/A"),
    "unicode.txt": lambda path: save(FRAME, path, sep="\t", encoding="utf-16", na_rep="?"),
    "reversed.csv.gz": lambda path: save(FRAME.iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}"), path),
    "with ids.csv": lambda path: FRAME.assign(ref=[f"r{n}" for n in range(60)], same=1, none=None).to_csv(path),
    "decomposed.csv": lambda path: save(FRAME.assign(city=FRAME["city"].str.normalize("NFD")), path),
    "t.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True, date_format="iso"),
    "t.json": lambda path: FRAME.to_json(path, date_format="iso"),
    "t.parquet": lambda path: FRAME.astype({"city": "category"}).to_parquet(path),
    "spark": spark,
}


@pytest.mark.parametrize("name", FORMS)
def test_each_saved_form_encodes_to_the_same_bits(clean, tmp_path, name):
    FORMS[name](tmp_path / name)
    task = prepared(tmp_path / name, target="plan")
    assert task.state["classes"] == ["007", "010"]
    assert encoded(task) == encoded(clean)


@pytest.mark.parametrize("name", FORMS)
def test_each_saved_form_is_the_same_test_set(clean, tmp_path, name):
    FORMS[name](tmp_path / name)
    first, second = (
        prepared(None, test=path, state=clean.state) for path in (tmp_path / name, clean.channels["train"].path)
    )
    assert encoded(first) == encoded(second)


def test_without_header_or_target_the_first_column_is_predicted(clean, tmp_path):
    path = save(FRAME[["plan", *FRAME.columns[:-1]]], tmp_path / "t.csv", header=False)
    assert encoded(prepared(path)) == encoded(clean)


@pytest.mark.parametrize("split", [{}, {"time_column": "joined"}, {"group_column": "city"}])
def test_another_host_and_other_batches_give_the_same_sets(tmp_path, monkeypatch, split):
    path = save(FRAME, tmp_path / "t.csv")
    task = prepared(path, target="plan", **split)
    monkeypatch.setattr(delimited, "BATCH_CHARACTERS", 200)
    assert encoded(prepared(path, target="plan", state=task.state, **split)) == encoded(task)
    assert prepared(path, target="plan", **split).state == task.state


def test_held_out_rows_do_not_touch_the_preprocessing(clean, tmp_path):
    frame = FRAME.copy()
    frame.loc[clean.datasets()["validation"].rows, ["balance", "city"]] = 1e9, "Atlantis"
    task = prepared(save(frame, tmp_path / "t.csv"), target="plan")
    assert task.state == clean.state
    assert encoded(task)["train"] == encoded(clean)["train"]


def test_the_future_and_repeat_customers_stay_out_of_training(tmp_path):
    frame = FRAME.assign(customer=np.arange(60) % 15)
    path = save(frame, tmp_path / "t.csv")
    sets = prepared(path, target="plan", time_column="Joined").datasets()
    assert frame["joined"][sets["validation"].rows].min() > frame["joined"][sets["train"].rows].max()
    task = prepared(path, target="plan", group_column="customer")
    sets = task.datasets()
    assert not set(frame["customer"][sets["validation"].rows]) & set(frame["customer"][sets["train"].rows])
    assert "customer" not in task.state["kinds"]


def test_what_was_inferred_is_said_and_can_be_overridden(tmp_path, capsys):
    frame = FRAME.assign(user_id=np.arange(60) * 7, same="x", rooms=["1", "2", "3+"] * 20)
    frame.loc[:4, "plan"] = None
    path = save(frame, tmp_path / "t.csv")
    assert sum(map(len, prepared(path, target="plan").datasets().values())) == 55
    said = capsys.readouterr().err
    for words in ("Classification of 'plan'", "keeps one): 'user_id'", "constant: 'same'", "left out 5 rows", "'3+'"):
        assert words in said
    state = prepared(path, target="plan", numeric=["zip", "user_id"], categorical=["visits"], ignore=["City"]).state
    assert {name: kind["type"][0] for name, kind in state["kinds"].items()} == dict(
        zip(["zip", "joined", "balance", "visits", "member", "user_id", "rooms"], "ndnccnc", strict=True)
    )
    assert list(prepared(path, target="plan", features=["user_id"]).state["kinds"]) == ["user_id"]


@pytest.mark.parametrize(
    ("values", "settings", "problem"),
    [
        ([0, 1, 2] * 20, {}, "classification"),
        ([0, 1, 2] * 20, {"problem": "regression"}, "regression"),
        ([0.5, 1, 2] * 20, {}, "regression"),
        (range(60), {}, "regression"),
        ([f"${n},000.50" for n in range(1, 61)], {}, "regression"),
        ([f"{n:03}" for n in range(30)] * 2, {}, "classification"),
    ],
)
def test_the_problem_is_told_from_the_target(tmp_path, values, settings, problem):
    assert (
        prepared(save(FRAME.assign(plan=values), tmp_path / "t.csv"), target="plan", **settings).state["problem"]
        == problem
    )


def test_a_column_that_starts_empty_is_still_used(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CHARACTERS", 5000)
    frame = customers(7000).assign(late=[None] * 6000 + [0.5, 1.5] * 500, word=[None] * 6000 + ["a", "b"] * 500)
    task = prepared(path := save(frame, tmp_path / "t.csv"), target="plan")
    assert [task.state["kinds"][name]["type"] for name in ("late", "word")] == ["number", "category"]
    assert encoded(task) == encoded(prepared(path, target="plan", state=task.state))


def changed(column, value, rows=7):
    frame = FRAME.astype(object)
    frame.loc[rows, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (changed("balance", "about 5"), {}, "line 9: column 'balance' has 'about 5', which is not a number"),
        (changed("joined", "soon"), {}, "line 9: column 'joined' has 'soon', which is not a date"),
        (changed("visits", "lots"), {"target": "visits"}, "line 9: column 'visits' has 'lots'"),
        (changed("joined", "01/02/2024", slice(None)), {}, "line 2: .*--day_first"),
        (changed("visits", "1,234").drop(columns="balance"), {}, "line 9: .*--decimal"),
        (changed("joined", None), {"time_column": "joined"}, "line 9: no value in the time column"),
        (FRAME, {"time_column": "city"}, "needs dates or numbers"),
        (FRAME, {"target": "plna"}, "Did you mean 'plan'.*'city', 'zip'"),
        (FRAME, {"ignore": ["nope"]}, "Setting ignore is 'nope'"),
        (FRAME, {"features": ["plan"]}, "cannot also be"),
        (FRAME, {"class_weight": {"7": 2}}, "names '7', which is not a class"),
        (FRAME, {"target": "balance", "class_weight": "balanced"}, "is for classes"),
        (FRAME.assign(plan="x"), {}, "only one class"),
        (FRAME.assign(plan=None), {}, "has no values"),
        (FRAME.assign(plan=[f"r{n}" for n in range(60)]), {}, "differs in nearly every row"),
        (FRAME[["plan"]].assign(same=1), {}, "No column is left"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_training_data_is_refused_with_the_cause(tmp_path, frame, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(save(frame, tmp_path / "t.csv"), **{"target": "plan", **settings})


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.assign(plan=FRAME["plan"] + "."), r"never saw, in 60 of 60 rows: '007\.', '010\.'"),
        (FRAME.drop(columns="plan"), "lacks the target column 'plan'"),
        (FRAME.drop(columns="zip"), "lacks columns that the model needs: 'zip'"),
    ],
    ids=["labels", "target", "feature"],
)
def test_a_test_set_unlike_training_is_refused(clean, tmp_path, frame, message):
    with pytest.raises(UserError, match=message):
        prepared(None, test=save(frame, tmp_path / "t.csv"), state=clean.state).datasets()


@pytest.fixture(scope="module")
def predict(clean):
    model = clean.model().eval()

    def predict(rows, kind="text/csv"):
        if isinstance(rows, str):
            rows = read_body(rows.encode(), kind, columns=clean.state["columns"], target="plan")
        with torch.no_grad():
            return clean.predict(model, rows)["probability_007"].tolist()

    return predict


def test_predict_gives_one_answer_for_text_and_typed_rows(clean, predict):
    expected = predict(FRAME.to_csv(index=False))
    assert len(set(expected)) == 60
    # pandas reads the code 00712 as a number.
    retyped = pd.read_csv(clean.channels["train"].path).iloc[:, ::-1].rename(columns=str.upper)
    assert predict(pa.Table.from_pandas(retyped)) == predict(pa.Table.from_pandas(FRAME)) == expected
    assert predict(FRAME.drop(columns="plan").to_csv(index=False, header=False)) == expected
    assert predict(FRAME[3:4].to_csv(index=False, header=False)) == pytest.approx(expected[3:4])
    sparse = FRAME[3:4].drop(columns="balance").to_json(orient="records", date_format="iso")
    assert predict(sparse, "application/json") == pytest.approx(expected[3:4])


def test_predict_answers_for_unseen_missing_and_wild_values(predict):
    assert np.isfinite(answers := predict("Atlantis,99999,2099-01-01,1e300,inf,maybe\n,,,,,\n")).all()
    assert len(answers) == 2


def test_a_category_is_matched_in_any_case_and_an_unknown_one_is_named_once(clean, capsys):
    task = prepared(None, test=clean.channels["train"].path, state=clean.state)
    rows = pa.Table.from_pandas(pd.concat([FRAME[:1]] * 3).assign(city=["Zürich", "ZÜRICH", "Zurch"]))
    model = task.model().eval()
    with torch.no_grad():
        exact, upper, unknown = [task.predict(model, rows) for _ in range(2)][1]["probability_007"]
    assert exact == pytest.approx(upper) and exact != unknown
    assert capsys.readouterr().err.count("absent in training: 'Zurch'.") == 1


def test_odd_columns_are_taken_for_what_they_are(tmp_path):
    columns = {
        "version": pa.array(["1.2.13", "1.2.10"] * 30, pa.string_view()),
        "seat": pa.array(["1A", "2A"] * 30, pa.large_string()),
        "weight": ["1 kg", "2 kg"] * 30,
        "depth": [1.7e308, 1.0, 2.0] * 20,
        "label": [*range(30)] * 2,
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    state = prepared(tmp_path / "t.parquet", target="label").state
    assert [kind["type"] for kind in state["kinds"].values()] == ["category", "category", "number", "number"]
    assert (state["gaps"], len(state["classes"])) == (["depth"], 30)


DAYS = (FRAME["joined"] - pd.Timestamp("1899-12-30")).dt.days


@pytest.mark.parametrize(
    ("name", "dates"),
    [
        ("JoinDate", DAYS),
        ("join_date", FRAME["joined"].dt.strftime("%Y%m%d")),
        ("joined_at", (DAYS - 25_569) * 86_400),
        ("timestamp", (DAYS - 25_569) * 86_400_000),
        ("joined", DAYS.astype(str).where(DAYS % 2 == 0, FRAME["joined"].astype(str))),
    ],
    ids=["serial", "compact", "seconds", "milliseconds", "mixed"],
)
def test_dates_saved_as_numbers_encode_as_the_dates_do(clean, predict, tmp_path, name, dates):
    frame = FRAME.assign(joined=dates)
    task = prepared(save(frame.rename(columns={"joined": name}), tmp_path / "t.csv"), target="plan")
    assert encoded(task) == encoded(clean)
    assert predict(pa.Table.from_pandas(frame)) == predict(FRAME.to_csv(index=False))


def test_numbers_are_not_taken_for_dates_unless_name_and_values_agree(tmp_path):
    frame = FRAME.assign(salary=DAYS, sales_to_date=DAYS, date_offset=FRAME["visits"], due_date=DAYS)
    kinds = prepared(save(frame, tmp_path / "t.csv"), target="plan", numeric=["due_date"]).state["kinds"]
    assert [name for name, kind in kinds.items() if kind["type"] == "date"] == ["joined"]
