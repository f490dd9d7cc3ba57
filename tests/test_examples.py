"""The examples, run as their own first lines say."""

import io
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from sklearn.datasets import load_wine

from support.jobs import ROOT, metric_lines, read_json, weights, wellcar
from support.scripts import logged


def copy(name, tmp_path):
    return shutil.copytree(ROOT / "examples" / name, tmp_path / name)


def test_the_own_task_learns_and_its_model_predicts_without_the_project(tmp_path):
    project = copy("own_task", tmp_path)
    subprocess.run([sys.executable, "make_data.py"], cwd=project, check=True)
    wellcar("train", cwd=project, config="job.yaml", trackers="none")
    model = shutil.move(project / "outputs" / "latest" / "model", tmp_path / "model")
    reported = read_json(project / "outputs" / "latest" / "metrics.json")["val_mae"]
    for file in project.glob("*.py"):
        file.unlink()

    printed = wellcar("predict", model, "data/validation.csv", cwd=project, keep="progression").stdout
    table = pd.read_csv(io.StringIO(printed))
    assert (table.prediction - table.progression).abs().mean() == pytest.approx(reported, rel=1e-4)
    assert reported < 0.8 * (table.progression - table.progression.median()).abs().mean()


def test_the_library_example_learns_and_saves_its_weights(tmp_path):
    project = copy("library", tmp_path)
    result = subprocess.run([sys.executable, "train.py"], cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert metric_lines(result.stdout)["val_accuracy"][-1] > 0.9
    assert weights(project / "outputs" / "model")["2.bias"].shape == (10,)


def test_the_script_example_learns_and_is_tracked(tmp_path):
    project = copy("script", tmp_path)
    load_wine(as_frame=True).frame.to_csv(project / "wine.csv", index=False)
    words = "train --script train.py --train wine.csv --epochs 30 --trackers none -- --checkpoints {checkpoint_dir}"
    wellcar(*words.split(), cwd=project)
    output = project / "outputs" / "latest"
    losses = [value for _, value in logged(output)["loss"]]
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 4
    assert weights(output / "model")
    assert (output / "checkpoints" / "last.pt").exists()
