"""Streams in the loop, and in the commands beside `train`."""

import itertools

import pytest
import torch

from support.jobs import ROOT, assert_same_weights, metric_lines, read_json, wellcar
from support.streams import Numbers, Streamed
from wellcar import UserError

TASK = f"{ROOT}/tests/support/streams.py:Streamed"


class Endless(Streamed):
    def datasets(self):
        return {"train": ({"id": number % 40, "noise": torch.rand(())} for number in itertools.count())}


class Empty(Streamed):
    def datasets(self):
        return {"train": Numbers(0)}


class Generated(Streamed):
    def datasets(self):
        return {name: (sample for sample in Numbers()) for name in ("train", "validation")}


class ScoredOnce(Streamed):
    def datasets(self):
        self.rows = getattr(self, "rows", iter(Numbers()))
        return {"train": Numbers(), "validation": self.rows}


def test_a_generator_is_made_anew_for_each_epoch_and_evaluation(train, capsys):
    train(Generated, epochs=3, batch_size=8)
    assert metric_lines(capsys.readouterr().out)["val_sum"] == [sum(range(23))] * 3


def test_an_endless_stream_ends_at_max_steps_and_goes_on_from_there(train):
    whole = train(Endless, max_steps=9, batch_size=4)
    train(Endless, "run", max_steps=4, batch_size=4)
    assert_same_weights(train(Endless, "run", max_steps=9, batch_size=4).weights, whole.weights)


@pytest.mark.parametrize("first", [{"epochs": 1}, {"max_steps": 6}, {"max_steps": 7}], ids=str)
def test_a_job_that_ended_near_an_epochs_end_goes_on_and_reports_each_epoch_once(train, capsys, first):
    """An epoch has six batches."""
    whole = train(Streamed, epochs=3, batch_size=8)
    losses = metric_lines(capsys.readouterr().out)["loss"]
    train(Streamed, "run", batch_size=8, **first)
    capsys.readouterr()
    assert_same_weights(train(Streamed, "run", epochs=3, batch_size=8).weights, whole.weights)
    assert metric_lines(capsys.readouterr().out)["loss"] == losses[1:]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (Empty, {}, "The train set has no samples"),
        (ScoredOnce, {"epochs": 2}, "The validation set has no samples. It can be read only once"),
        (Streamed, {"schedule": "cosine"}, "Set max_steps"),
    ],
)
def test_what_a_stream_cannot_do_is_said(train, kind, settings, message):
    with pytest.raises(UserError, match=message):
        train(kind, **settings)


def test_check_says_what_it_cannot_know(tmp_path):
    table = wellcar("check", cwd=tmp_path, task=TASK, epochs=1, batch_size=64).stdout
    for words in ("a train stream, a validation stream", "an unknown number of size 64", "from 1 step on"):
        assert words in table
    assert "unknown, since a stream has no length" in table


def test_a_saved_model_is_scored_on_a_generator(tmp_path):
    wellcar("train", cwd=tmp_path, task=TASK, max_steps=1, trackers="none", output_dir="run")
    (tmp_path / "test.txt").write_text(" ".join(map(str, range(100))))
    wellcar("evaluate", "run/model", cwd=tmp_path, test="test.txt")
    scores = read_json(tmp_path / "metrics.json")
    assert (scores["test_count"], scores["test_sum"]) == (100, 4950)
