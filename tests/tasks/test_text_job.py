"""The text task through the real entrypoint, on two processes."""

import numpy as np
import pytest
import torch

import wellcar
from support.jobs import read_json
from support.media import assert_resumes, evaluated, reviews, tiny_encoder, train_on_two, without

TEST = reviews(30, seed=1)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for name, rows in {"train": reviews(200), "test": TEST}.items():
        (folder / f"{name}.tsv").write_text("".join(f"{label}\t{text}\n" for text, label in rows))
    model = {"channel": f"pretrained={tiny_encoder(folder / 'base')}", "model": "pretrained"}
    settings = {"train": folder / "train.tsv", "test": folder / "test.tsv", "epochs": 5, "lr": 0.01, **model}
    return folder, train_on_two(folder, **settings), settings


@torch.no_grad()
def test_the_saved_model_stands_alone_and_agrees_with_plain_transformers(job, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder, texts = job[0], [text for text, _ in TEST]
    metrics, saved = read_json(folder / "out/metrics.json"), folder / "out/model"
    with without(folder / "base"):
        model = wellcar.load(saved)
        predicted = model.predict(folder / "test.tsv")
        assert model.predict(texts).equals(predicted)
        assert evaluated(folder, folder / "test.tsv", tmp_path)["test_loss"] == pytest.approx(
            metrics["test_loss"], 1e-4
        )
    assert np.mean(predicted["prediction"] == [label for _, label in TEST]) == pytest.approx(metrics["test_accuracy"])
    assert metrics["test_accuracy"] > 0.9
    plain = AutoModelForSequenceClassification.from_pretrained(saved)
    logits = plain(**AutoTokenizer.from_pretrained(saved)(texts, padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(logits.softmax(1)[:, plain.config.label2id["good"]], predicted["probability_good"], 1e-4)


def test_it_resumes_to_the_same_weights(job):
    assert_resumes(*job)
