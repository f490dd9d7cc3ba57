import argparse
import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import wellcar
from wellcar.engine.diagnostics import histogram_callbacks
from wellcar.journal.reader import history
from wellcar.journal.writer import Journal
from wellcar.tracking.user_log import attach


@pytest.fixture
def journal(tmp_path):
    (tmp_path / "out").mkdir()
    journal = Journal(tmp_path / "out/journal.jsonl")
    attach(journal, lambda: 7)
    yield journal
    attach(None)


def test_tensors_and_numpy_values_become_floats(journal):
    weights = torch.tensor([1.0, 2.0], requires_grad=True)
    wellcar.log({"a": weights, "b": torch.tensor([1, 2]), "c": np.int64(3), "d": {"e": np.ones(2)}, "f": True})
    wellcar.log({"g": weights.bfloat16()}, step=np.int64(2))
    assert [(item["step"], item["values"]) for item in history(journal.path)] == [
        (7, {"a": 1.5, "b": 1.5, "c": 3.0, "d/e": 1.0, "f": 1.0}),
        (2, {"g": 1.5}),
    ]


@pytest.mark.parametrize("value", ["0.5", None, math.nan, math.inf, [1, 2], torch.empty(0), np.array(["a"]), 10**400])
def test_a_value_that_is_no_number_is_skipped_with_one_warning(journal, value, capsys):
    for _ in range(3):
        wellcar.log({"bad": value, "good": 1})
    assert [item["values"] for item in history(journal.path)] == [{"good": 1.0}] * 3
    assert capsys.readouterr().err.count("'bad'") == 1


def test_params_are_taken_from_namespaces_without_their_secrets(journal):
    net = dataclasses.make_dataclass("Net", ["width", "act"])(np.int32(8), torch.nn.ReLU)
    wellcar.log(params=argparse.Namespace(net=net, db=SimpleNamespace(password="hunter2pass")))
    (item,) = history(journal.path)
    assert item["values"] == {"net": {"width": 8, "act": "ReLU"}, "db": {"password": "[hidden]"}}


def test_an_artifact_is_copied_so_that_the_original_can_go(journal, tmp_path, capsys):
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots/roc.svg").write_text("curve")
    for path in (tmp_path / "plots", tmp_path / "gone", tmp_path):
        wellcar.log(artifact=path)
    assert [item["path"] for item in history(journal.path)] == ["artifacts/plots"]
    assert (tmp_path / "out/artifacts/plots/roc.svg").read_text() == "curve"
    assert capsys.readouterr().err.count("Warning") == 2


def test_a_script_joins_its_job_on_rank_0_only(journal, monkeypatch):
    attach(None)
    wellcar.log({"nowhere": 1})
    monkeypatch.setenv("WELLCAR_JOURNAL", str(journal.path))
    for rank in "010":
        monkeypatch.setenv("RANK", rank)
        wellcar.log({"counted": 1})
    assert [item["step"] for item in history(journal.path)] == [0, 1]


def test_a_restarted_script_counts_on_so_that_its_points_are_not_taken_for_replays(journal, monkeypatch):
    attach(None)
    monkeypatch.setenv("WELLCAR_JOURNAL", str(journal.path))
    journal.append("metrics", step=4, scope="user", values={"counted": 1})
    journal.append("start", run="r")
    wellcar.log({"counted": 2})
    assert [item["step"] for item in history(journal.path) if "step" in item] == [4, 5]


def test_an_artifact_that_cannot_be_copied_does_not_fail_the_job(journal, tmp_path, capsys):
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots/latest").symlink_to("gone")
    wellcar.log(artifact=tmp_path / "plots")
    assert "Cannot copy" in capsys.readouterr().err


def test_a_sharded_tensor_is_skipped_since_the_other_ranks_would_never_answer(journal, capsys):
    from torch.distributed.tensor import Partial, Replicate

    spread, whole = torch.tensor(1.0), torch.tensor(2.0)
    spread.placements, whole.placements = (Partial(),), (Replicate(),)
    wellcar.log({"spread": spread, "whole": whole})
    assert [item["values"] for item in history(journal.path)] == [{"whole": 2.0}]
    assert "full_tensor()" in capsys.readouterr().err


def test_watch_writes_histograms_every_n_steps(journal, monkeypatch):
    monkeypatch.setattr("wellcar.engine.diagnostics._AT_ONCE", 7)
    model = torch.nn.Sequential(torch.nn.Embedding(10, 3, sparse=True), torch.nn.Linear(3, 1))
    model(torch.tensor([1, 2])).sum().backward()
    model[1].weight.grad[0, 0] = math.inf
    (watch,) = histogram_callbacks(wellcar.Settings(wandb_watch="all", wandb_watch_every=2), journal)
    for step in range(1, 6):
        watch.on_step(SimpleNamespace(step=step, model=model))
    items = list(history(journal.path))
    assert [item["step"] for item in items] == [2, 4]
    sizes = {name: sum(histogram["counts"]) for name, histogram in items[0]["values"].items()}
    assert (sizes["parameters/0.weight"], sizes["gradients/0.weight"], sizes["gradients/1.weight"]) == (30, 6, 2)
    weights, found = model[0].weight.detach(), items[0]["values"]["parameters/0.weight"]
    assert (found["low"], found["high"]) == (weights.min(), weights.max())
    assert histogram_callbacks(wellcar.Settings(), journal) == []
