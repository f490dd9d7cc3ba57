import io
import os
import subprocess
import sys
import types

import boto3
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from moto import mock_aws

import wellcar
from support.saved_models import assert_same_rows, frame, pack, run
from wellcar.storage import s3


def test_each_row_gets_a_prediction_probabilities_and_its_kept_columns(trained, wine, capsys):
    found = frame(run(capsys, "predict", trained / "model", wine / "test.csv", "--keep", "Bottle,grape").out)
    assert list(found.columns[:3]) == ["bottle", "grape", "prediction"]
    assert found["bottle"].tolist() == [f"{number:04}" for number in range(140, 178)]
    assert (found["prediction"] == found["grape"]).mean() > 0.85
    probabilities = found.filter(like="probability_")
    assert probabilities.sum(axis=1).tolist() == pytest.approx([1] * 38, abs=1e-5)
    assert (probabilities.idxmax(axis=1) == "probability_" + found["prediction"]).all()


def test_a_folder_of_parts_goes_to_parquet_in_order(trained, wine, tmp_path, capsys):
    rows = frame((wine / "test.csv").read_text())
    (tmp_path / "parts").mkdir()
    rows[:20].to_csv(tmp_path / "parts" / "0.csv", index=False, sep=";", decimal=",", encoding="utf-16")
    rows[20:].to_parquet(tmp_path / "parts" / "1.parquet")
    output = tmp_path / "new" / "p.parquet"
    run(capsys, "predict", trained, tmp_path / "parts", "--output", output, "--keep", "bottle")
    found = pd.read_parquet(output)
    assert found.pop("bottle").tolist() == rows["bottle"].tolist()
    assert_same_rows(found, wellcar.load(trained).predict(rows))


def test_model_input_and_output_can_all_be_on_s3(line, tmp_path, capsys):
    s3._connect.cache_clear()
    with mock_aws():
        client = boto3.client("s3")
        client.create_bucket(Bucket="bucket")
        client.upload_file(str(pack(line, tmp_path / "m.tar.gz")), "bucket", "job/output/model.tar.gz")
        for key, text in {"in/a.csv": "x\n1\n2\n", "in/b.csv": "x\n3\n", "in/_SUCCESS": ""}.items():
            client.put_object(Bucket="bucket", Key=key, Body=text)
        run(capsys, "predict", "s3://bucket/job/output/model.tar.gz", "s3://bucket/in", "--output", "s3://bucket/out/")
        written = client.get_object(Bucket="bucket", Key="out/predictions.csv")["Body"].read()
    s3._connect.cache_clear()
    assert written == b"prediction,unit\n3,m\n5,m\n7,m\n"


def test_standard_input_and_reading_settings(line, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=io.BytesIO(b"id;x\n007;1,250\n")))
    printed = run(capsys, "predict", line, "-", "--decimal", "comma", "--keep", "id", "--unit", "km")
    assert printed.out == "id,prediction,unit\n007,3.5,km\n"


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(line, tmp_path, capsys):
    notes = ["=SUM(A1)", "@cmd", "-2+cmd|x", "-1.5e-3", "+44 20 7946", "-", "<=50K"]
    pd.DataFrame({"=note": notes, "x": -2}).to_csv(tmp_path / "in.csv", index=False)
    printed = run(capsys, "predict", line, tmp_path / "in.csv", "--keep", "=note")
    assert frame(printed.out)["'=note"].tolist() == [f"'{note}" for note in notes[:3]] + notes[3:]
    assert frame(printed.out)["prediction"].tolist() == [-3] * 7
    assert "--verbatim" in printed.err
    printed = run(capsys, "predict", line, tmp_path / "in.csv", "--keep", "=note", "--verbatim")
    assert frame(printed.out)["=note"].tolist() == notes


def test_a_late_bad_value_is_placed_and_spoils_no_earlier_output(trained, wine, tmp_path, capsys):
    rows = pd.concat([pd.read_csv(wine / "test.csv")] * 40, ignore_index=True).astype({"alcohol": object})
    rows.loc[1498, "alcohol"] = "strong"
    rows.to_csv(tmp_path / "in.csv", index=False)
    (tmp_path / "out.csv").write_text("earlier")
    printed = run(capsys, "predict", trained, tmp_path / "in.csv", "--output", tmp_path / "out.csv", expect=2)
    assert "in.csv, line 1500" in printed.err
    assert "strong" in printed.err
    assert (tmp_path / "out.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.csv"], "absent.csv does not exist"),
        (["in.csv", "--keep", "name"], "--keep name: the input has no such column. It has: x, unit"),
        (["in.csv", "--keep", "unit"], "the predictions have a column of that name"),
        (["in.csv", "--output", "in.csv"], "is one of the input files"),
        (["in.csv", "--output", "in.csv/p.csv"], "Cannot write to"),
        (["in.csv", "--output", "p.xlsx"], "CSV or Parquet"),
        (["in.csv", "other.csv"], "unexpected argument 'other.csv'"),
        ([], "required: INPUT"),
    ],
)
def test_a_bad_command_says_why(line, tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("x,unit\n1,m\n")
    assert message in run(capsys, "predict", line, *words, expect=2).err
    assert os.listdir() == ["in.csv"]


MEASURE = """
import resource, sys
from wellcar.cli import main
for name in ("small", "large"):
    assert main(["predict", sys.argv[1], f"{name}.csv", "--keep", "note", "--output", f"{name}.parquet"]) == 0
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))
"""


def test_memory_does_not_grow_with_the_input(line, tmp_path):
    for name, count in [("small", 20_000), ("large", 120_000)]:
        rows = pa.table({"x": range(count), "note": pa.repeat("n" * 2000, count)})
        pyarrow.csv.write_csv(rows, tmp_path / f"{name}.csv")
    result = subprocess.run([sys.executable, "-c", MEASURE, line], cwd=tmp_path, capture_output=True, text=True)
    (tmp_path / "large.csv").unlink()
    assert result.returncode == 0, result.stderr
    small, large = map(float, result.stdout.split())
    assert large - small < 100, "200 MB more input"
    assert pd.read_parquet(tmp_path / "large.parquet", columns=["prediction"])["prediction"].iloc[-1] == 239_999


def test_settings_may_stand_anywhere(line, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("x\n1\n")
    printed = run(capsys, "predict", "--unit", "km", line, "--device=cpu", tmp_path / "rows.csv", "--keep", "x")
    assert printed.out == "x,prediction,unit\n1,3,km\n"


@pytest.mark.parametrize(
    ("command", "flag", "value", "message"),
    [
        ("predict", "--output", "gs://bucket/scored.csv", "must be a path"),
        ("evaluate", "--output_dir", "azureml://datastores/store/paths/scores", "must be a path"),
        ("predict", "--output_dir", "scored", "is for training"),
        ("evaluate", "--validation", "other.csv", "is for training"),
        ("evaluate", "--target", "cellar", "was fixed when this model was trained"),
    ],
)
def test_a_flag_that_would_not_do_what_it_says_is_refused(
    trained, wine, tmp_path, monkeypatch, capsys, command, flag, value, message
):
    monkeypatch.chdir(tmp_path)
    data = ["--test"] * (command == "evaluate") + [wine / "test.csv"]
    assert message in run(capsys, command, trained, *data, flag, value, expect=2).err
    assert not list(tmp_path.iterdir())
