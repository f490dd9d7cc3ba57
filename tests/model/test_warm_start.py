import json
import shutil

import pandas as pd
import pytest
import torch

from support.containers import lay_out_sagemaker
from support.jobs import metric_lines, read_json, weights, wellcar
from support.saved_models import new_task, pack, save_line, warm_start
from wellcar import load
from wellcar.base.errors import UserError
from wellcar.job.channel import Channel
from wellcar.model.description import saved_task
from wellcar.model.warm_start import inherited_values, warm_state, warm_weights


def test_a_warm_start_begins_near_the_earlier_runs_final_loss(wine, tmp_path):
    common = {"train": wine / "train.csv", "batch_size": 16, "lr": 0.0001, "trackers": "none", "cwd": tmp_path}
    cold = wellcar(**common, target="grape", hidden="96,48", epochs=60, patience=0, output_dir="cold")
    archive = pack(tmp_path / "cold" / "model", tmp_path / "model.tar.gz")
    warm = wellcar(**common, init_from=archive, epochs=1, output_dir="warm")
    before, after = metric_lines(cold.stdout)["loss"], metric_lines(warm.stdout)["loss"]
    print(f"first {before[0]}, final {before[-1]}, warm {after[0]}")
    assert before[-1] < before[0] / 3
    assert after[0] == pytest.approx(before[-1], rel=0.2)
    first, second = (read_json(tmp_path / run / "model" / "model.json") for run in ("cold", "warm"))
    assert second["preprocessing"] == first["preprocessing"]


def test_sagemakers_model_channel_brings_a_users_task_and_its_settings(tmp_path):
    ml = tmp_path / "ml"
    lay_out_sagemaker(ml, {"epochs": "1", "trackers": "none"}, ["train", "model"])
    (ml / "input/data/train/rows.csv").write_text("x,y\n0,1\n1,5\n")
    earlier = save_line(tmp_path, unit="km")
    torch.save({"weight": torch.tensor([[3.0]]), "bias": torch.zeros(1)}, earlier / "model.pth")
    pack(earlier, ml / "input/data/model/model.tar.gz")
    printed = wellcar("train", cwd=tmp_path, env={"SAGEMAKER_BASE_DIR": str(ml)})
    assert metric_lines(printed.stdout)["loss"] == [0.5]
    assert load(ml / "model").predict([1])["unit"].tolist() == ["km"]


def test_an_inferred_task_takes_its_own_settings_and_may_come_from_the_latest_run(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n0,1\n1,5\n")
    earlier = save_line(tmp_path / "outputs" / "earlier", unit="km")
    torch.save({"weight": torch.tensor([[3.0]]), "bias": torch.zeros(1)}, earlier / "model.pth")
    (tmp_path / "outputs" / "latest").symlink_to("earlier")
    job = {"train": "rows.csv", "epochs": 1, "trackers": "none", "unit": "mile"}
    printed = wellcar(cwd=tmp_path, init_from="outputs/latest/model", **job)
    assert metric_lines(printed.stdout)["loss"] == [0.5]
    assert load(tmp_path / "outputs" / "latest").predict([1])["unit"].tolist() == ["mile"]


def test_resume_from_starts_from_the_model_where_no_checkpoints_match(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n0,1\n1,5\n")
    earlier = save_line(tmp_path / "earlier", unit="km")
    torch.save({"weight": torch.tensor([[3.0]]), "bias": torch.zeros(1)}, earlier / "model.pth")
    (tmp_path / "earlier" / "checkpoints" / ("0" * 16)).mkdir(parents=True)
    (tmp_path / "earlier" / "checkpoints" / ("0" * 16) / "step-00000001.json").write_text("{}")
    job = {"train": "rows.csv", "epochs": 1, "trackers": "none", "unit": "mile", "output_dir": "out"}
    printed = wellcar("--resume-from", "earlier", cwd=tmp_path, **job)
    assert metric_lines(printed.stdout)["loss"] == [0.5]
    assert load(tmp_path / "out").predict([1])["unit"].tolist() == ["mile"]


def test_a_later_version_of_a_task_gets_what_the_earlier_one_did_not_fit(tmp_path, monkeypatch):
    model = save_line(tmp_path)
    (model / "model.json").write_text(json.dumps(read_json(model / "model.json") | {"preprocessing": {"mean": 1}}))
    task = new_task(saved_task(Channel("init_from", model), tmp_path), tmp_path / "scratch", tmp_path / "rows.csv")
    monkeypatch.setattr(task, "prepare", lambda train: {"mean": 2, "spread": 3})
    assert warm_state(task, Channel("init_from", model)) == {"mean": 1, "spread": 3}


@pytest.fixture
def warm(trained, wine, tmp_path):
    """Start from the trained model on changed data."""

    def warm(change, **values):
        change(pd.read_csv(wine / "train.csv")).to_csv(tmp_path / "new.csv", index=False)
        return warm_start("tabular", trained / "model", tmp_path / "new.csv", tmp_path / "scratch", **values)

    return warm


def test_the_saved_preprocessing_encodes_the_new_data(warm, trained):
    task, _ = warm(lambda rows: rows[:70].assign(alcohol=rows["alcohol"] + 5, vintage=rows["hue"] * 2), lr=0.5)
    saved = read_json(trained / "model" / "model.json")["preprocessing"]
    assert task.state["numbers"] == saved["numbers"]
    assert task.datasets()["train"].take(torch.arange(50))["numbers"].nanmean(0).max() > 2


def test_changed_columns_are_reported(warm, capsys):
    warm(lambda rows: rows.assign(vintage=rows["hue"] * 2))
    assert "trained without the columns 'vintage'" in capsys.readouterr().err


def test_a_column_that_the_weights_need_is_named(warm):
    with pytest.raises(UserError, match=r"lacks .*'hue'"):
        warm(lambda rows: rows.drop(columns="hue"))


def test_a_new_class_gets_a_row_of_the_head_and_the_old_ones_keep_theirs(warm, trained, capsys):
    task, found = warm(lambda rows: rows.replace({"grape": {"barolo": "arneis"}}))
    assert task.state["classes"] == ["barbera", "barolo", "grignolino", "arneis"]
    assert [count > 0 for count in task.state["class_counts"]] == [True, False, True, True]
    for name, old in weights(trained / "model").items():
        assert torch.equal(found[name][: len(old)], old)
    assert len(found[name]) == 4
    said = capsys.readouterr().err
    assert "classes that init_from lacks: 'arneis'" in said
    assert "no rows of init_from's classes 'barolo'" in said


def test_wholly_other_classes_replace_the_old_ones(warm, capsys):
    task, _ = warm(lambda rows: rows.assign(grape=(rows["hue"] > 1).map({True: "yes", False: "no"})))
    assert (task.state["classes"], task.state["positive_class"]) == (["no", "yes"], "yes")
    assert "The classes have changed" in capsys.readouterr().err


def test_the_split_follows_the_new_jobs_settings(warm):
    task, _ = warm(lambda rows: rows, time_column="bottle", numeric="bottle")
    sets = task.datasets()
    assert sets["train"].rows.max() < sets["validation"].rows.min()


@pytest.mark.parametrize(
    ("change", "values", "message"),
    [
        (lambda rows: rows, {"hidden": "300,300"}, "most of the saved weights do not fit"),
        (lambda rows: rows, {"target": "cellar"}, "predicts 'grape', not 'cellar'"),
        (lambda rows: rows.assign(grape=rows["hue"]), {}, "predicts classes, but the new target is read as quantities"),
    ],
)
def test_a_start_that_would_not_be_warm_is_refused(warm, change, values, message):
    with pytest.raises(UserError, match=message):
        warm(change, **values)


def test_only_what_describes_the_model_is_inherited(trained, tmp_path):
    values = inherited_values(Channel("model", trained / "model"), tmp_path)
    assert (values["target"], values["hidden"]) == ("grape", [96, 48])
    assert not {"lr", "epochs", "batch_size", "seed"} & values.keys()


def test_bare_weights_start_any_model_that_they_fit(line, tmp_path):
    source = Channel("init_from", shutil.copy(line / "model.pth", tmp_path / "mine.pt"))
    model = torch.nn.Linear(1, 1)
    warm_weights(model, source, tmp_path)
    assert (saved_task(source, tmp_path), model.weight.item()) == (None, 2)
