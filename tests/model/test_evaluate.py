import shutil

import pytest

from support.jobs import metric_lines, read_json
from support.saved_models import pack, run


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "line.csv").write_text("x,y\n0,1\n1,5\n")


def test_an_archive_gets_the_scores_that_its_job_reported(trained, wine, tmp_path, capsys):
    archive = pack(trained / "model", tmp_path / "model.tar.gz")
    printed = run(capsys, "evaluate", archive, "--test", wine / "test.csv", "--require", "test_accuracy >= 0.8")
    reported = {name: value for name, value in read_json(trained / "metrics.json").items() if name.startswith("test_")}
    assert read_json("metrics.json") == pytest.approx(reported)
    assert metric_lines(printed.out)["test_accuracy"] == [pytest.approx(reported["test_accuracy"], rel=1e-5)]


@pytest.mark.parametrize(
    ("bars", "code"),
    [
        (["test_loss<=2"], 0),
        (["test_loss<2"], 1),
        (["test_loss>3", "test_loss<3"], 1),
        (["test_loss>1,test_loss<1"], 1),
    ],
)
def test_every_bar_counts_and_the_scores_are_written_either_way(line, capsys, bars, code):
    flags = [f"--require={bar}" for bar in bars]
    printed = run(capsys, "evaluate", line, "--test", "line.csv", *flags, "--output-dir", "scores", expect=code)
    assert read_json("scores/metrics.json") == {"test_loss": 2.0}
    assert ("misses its bar: test_loss is 2, not" in printed.err) == bool(code)


@pytest.mark.parametrize(
    ("bar", "message"),
    [("test_roc_auc>=0.8", "no score 'test_roc_auc'"), ("test_loss", "in quotes"), ("", "is not a bar")],
)
def test_a_bar_that_cannot_be_checked_never_passes(line, capsys, bar, message):
    assert message in run(capsys, "evaluate", line, "--test", "line.csv", "--require", bar, expect=2).err


def test_a_training_jobs_other_figures_survive(trained, wine, tmp_path, capsys):
    output = shutil.copytree(trained, tmp_path / "out")
    run(capsys, "evaluate", output, "--test", wine / "train.csv", "--output_dir", output)
    before, after = read_json(trained / "metrics.json"), read_json(output / "metrics.json")
    assert after["val_loss"] == before["val_loss"]
    assert after["test_loss"] != before["test_loss"]
