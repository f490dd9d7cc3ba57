"""The image task through the real entrypoint, on two processes."""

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
