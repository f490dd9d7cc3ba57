"""The image task through the real entrypoint, on two processes."""

import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import wellcar
from support.jobs import read_json
from support.media import assert_resumes, evaluated, train_on_two


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("image"), load_digits(n_class=3)
    for number, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        file = folder / ("test" if number % 5 == 0 else "train") / f"digit {label}" / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(file)
    settings = {"train": folder / "train", "test": folder / "test", "epochs": 3, "augment": "rotate,color"}
    return folder, train_on_two(folder, **settings), settings


def test_the_saved_model_predicts_and_scores_as_it_did_in_the_job(job, tmp_path):
    folder = job[0]
    metrics, files = read_json(folder / "out/metrics.json"), sorted((folder / "test").glob("*/*.png"))
    predicted = wellcar.load(folder / "out/model").predict(folder / "test")["prediction"]
    assert metrics["test_accuracy"] > 0.9
    assert np.mean(predicted == [file.parent.name for file in files]) == pytest.approx(metrics["test_accuracy"])
    assert evaluated(folder, folder / "test", tmp_path)["test_loss"] == pytest.approx(metrics["test_loss"], rel=1e-4)


def test_it_resumes_to_the_same_weights(job):
    assert_resumes(*job)


def test_a_sharded_warm_start_keeps_what_was_learned_and_gains_a_class(job, tmp_path):
    folder = job[0]
    shutil.copytree(folder / "test", tmp_path / "more")
    (tmp_path / "more/blank").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "more/blank/0.png")
    start = {"init_from": folder / "out/model", "strategy": "fsdp", "max_steps": 2, "lr": 1e-6}
    train_on_two(tmp_path, train="more", test=folder / "test", **start)
    predicted = wellcar.load(tmp_path / "out/model").predict(folder / "test")
    accuracy = np.mean(predicted["prediction"] == [file.parent.name for file in sorted(folder.glob("test/*/*"))])
    assert "probability_blank" in predicted
    assert read_json(tmp_path / "out/metrics.json")["test_accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.9
