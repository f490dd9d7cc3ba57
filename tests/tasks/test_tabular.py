"""The tabular task through the real entrypoint."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from support.jobs import assert_same_weights, metric_lines, read_json, wellcar
from support.media import assert_resumes, train_on_two
from support.tables import customers, save
from wellcar import load
from wellcar.tasks.tabular.features import find_edges, find_peaks, response_of

MAPPED = """
import torch
from wellcar.engine.batches import arrays
from wellcar.tasks.tabular.task import TabularTask

arrays.memory_limit = lambda: 1000


class Mapped(TabularTask):
    def datasets(self):
        sets = super().datasets()
        assert all(rows.resident(torch.device("cpu"), 2) is None for rows in sets.values())
        return sets
"""


def train(folder, **settings):
    result = wellcar("train", cwd=folder, output_dir=folder / "out", trackers="none", **settings)
    return result, read_json(folder / "out" / "metrics.json")


def test_defaults_learn_a_small_real_table_and_predict_agrees_with_the_scores(tmp_path):
    frame = datasets.load_breast_cancer(as_frame=True).frame
    test = frame[::4]
    paths = {"train": save(frame.drop(test.index), tmp_path / "train.csv"), "test": save(test, tmp_path / "test.csv")}
    result, metrics = train(tmp_path, target="target", **paths)
    assert metrics["test_accuracy"] > 0.93 and metrics["test_roc_auc"] > 0.98
    assert metrics["test_baseline_accuracy"] == pytest.approx(test["target"].mean())
    assert {"val_macro_f1", "val_average_precision", "test_roc_auc"} <= metric_lines(result.stdout).keys()
    guessed = np.array(load(tmp_path / "out" / "model").predict(test)["prediction"], dtype=int)
    assert (guessed == test["target"]).mean() == pytest.approx(metrics["test_accuracy"])


def test_regression_is_scored_and_predicted_in_the_targets_own_units(tmp_path):
    inputs, target = datasets.make_friedman1(1000, noise=0.5, random_state=0)
    frame = pd.DataFrame(inputs).add_prefix("x").assign(price=1e9 + 1000 * target)
    frame[:800].to_parquet(tmp_path / "train.parquet")
    _, metrics = train(tmp_path, target="price", train="train.parquet", test=save(frame[800:], tmp_path / "test.csv"))
    assert metrics["test_r2"] > 0.85
    errors = np.array(load(tmp_path / "out" / "model").predict(frame[800:])["prediction"]) - frame["price"][800:]
    assert errors.abs().mean() == pytest.approx(metrics["test_mae"], rel=1e-3)


def test_a_job_resumed_on_many_parts_reaches_the_weights_of_one_clean_file(tmp_path):
    frame = customers(600)
    for start in range(0, 600, 150):
        save(frame[start : start + 150], tmp_path / "parts" / "data" / f"part-{start:04}.csv.gz", sep=";", decimal=",")
    train(tmp_path / "parts", train="data", target="plan", epochs=1)
    result, _ = train(tmp_path / "parts", train="data", target="plan", epochs=3)
    assert "Resumed" in result.stderr
    train(tmp_path, train=save(frame, tmp_path / "t.csv"), target="plan", epochs=3)
    assert_same_weights(tmp_path / "parts" / "out" / "model", tmp_path / "out" / "model")


def test_a_telling_value_in_a_column_of_zeros_gets_a_piece_and_a_flag_of_its_own():
    random = np.random.RandomState(0)
    values = np.where(random.rand(20_000) < 0.9, 0, random.randint(1, 40, 20_000)).astype(float)
    response = response_of(((values == 17) | (random.rand(20_000) < 0.1)).astype(int), classes=True)
    edges = find_edges(values, response, bins=48)
    assert [edges[peak : peak + 2].tolist() for peak in find_peaks(values, response, edges)] == [[16.5, 17.5]]


def test_a_table_that_stays_mapped_resumes_exactly_on_two_ranks(tmp_path):
    (tmp_path / "mapped.py").write_text(MAPPED)
    frame = customers(400)
    for start in range(0, 400, 40):
        save(frame[start : start + 40], tmp_path / "data" / f"part-{start:04}.csv")
    settings = {"task": f"{tmp_path}/mapped.py:Mapped", "train": tmp_path / "data", "target": "plan", "epochs": 2}
    assert_resumes(tmp_path, train_on_two(tmp_path, **settings), settings)
