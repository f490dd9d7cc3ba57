"""The examples, run as their own first lines say."""

import io
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine

from support.jobs import ROOT, assert_same_weights, metric_lines, read_json, weights, wellcar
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


WATCHED_GAN = """
import os, pathlib, signal, time
import torch
import wellcar
from task import DigitsGan

class Watch(wellcar.Callback):
    def on_step(self, run):
        name = os.environ["NAME"]
        torch.save(run.model["generator"].state_dict(), f"{name}-{run.rank}.pt")
        if run.step == int(os.environ["KILL_AT"]) and run.rank == 0:
            while not list(pathlib.Path(name).rglob("step-*35*.json")):
                time.sleep(0.01)
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

class Watched(DigitsGan):
    def callbacks(self):
        return [Watch()]
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_the_gan_resumes_bit_for_bit_after_a_kill_and_all_ranks_hold_one_generator(tmp_path, processes):
    project = copy("gan", tmp_path)
    subprocess.run([sys.executable, "make_data.py"], cwd=project, check=True)
    (project / "watched.py").write_text(WATCHED_GAN)
    job = {"config": "job.yaml", "task": "watched.py:Watched", "epochs": 2, "checkpoint_every": 35, "trackers": "none"}

    def train(name, kill_at=0):
        env, code = {"NAME": name, "KILL_AT": str(kill_at)}, -signal.SIGKILL if kill_at else 0
        return wellcar("train", cwd=project, env=env, expect=code, output_dir=name, processes=processes, **job)

    whole = train("whole")
    train("killed", kill_at=40)
    resumed = train("killed")
    assert "Resumed from the checkpoint at step 35" in resumed.stderr

    assert_same_weights(project / "killed" / "model", project / "whole" / "model")
    for name in ("d_loss", "g_loss"):
        assert metric_lines(resumed.stdout)[name] == metric_lines(whole.stdout)[name][1:]
    trained = torch.load(project / "whole-0.pt")
    for file in (f"{name}-{rank}.pt" for name in ("whole", "killed") for rank in range(processes)):
        assert_same_weights(torch.load(project / file), trained)
    assert not torch.equal(weights(project / "whole" / "model")["generator.0.weight"], trained["0.weight"])
    assert np.load(project / "whole" / "model" / "samples.npy").shape == (1024, 1, 8, 8)
