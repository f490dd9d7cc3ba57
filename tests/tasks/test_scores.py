import math

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from wellcar.settings.values import validate
from wellcar.tasks.labels import UNSEEN
from wellcar.tasks.scores import ClassLoss, class_metrics, confusion_chart, quantity_metrics
from wellcar.tasks.supervised_settings import SupervisedSettings

TWO = {"classes": ["fraud", "ok"], "class_counts": [10, 90], "positive_class": "fraud"}


def scored(metrics, output, target):
    return {name: metric(torch.as_tensor(output), torch.as_tensor(target)) for name, metric in metrics.items()}


@pytest.mark.parametrize("seed", range(5))
def test_class_scores_and_baselines_agree_with_scikit_learn(seed):
    random = np.random.RandomState(seed)
    logits, true = random.randint(-2, 3, (200, 2)).astype(np.float32), (random.rand(200) > 0.2).astype(int)
    expected = {}
    for prefix, guess, score in (("", logits.argmax(1), logits @ [1, -1]), ("baseline_", np.ones(200), np.zeros(200))):
        expected |= {
            f"{prefix}accuracy": reference.accuracy_score(true, guess),
            f"{prefix}macro_f1": reference.f1_score(true, guess, average="macro"),
            f"{prefix}roc_auc": reference.roc_auc_score(true == 0, score),
            f"{prefix}average_precision": reference.average_precision_score(true == 0, score),
        }
    assert scored(class_metrics(TWO), logits, true) == pytest.approx(expected)


def test_quantity_scores_and_baselines_agree_with_scikit_learn():
    guess, true = np.random.RandomState(0).randn(2, 50)
    functions = {
        "rmse": reference.root_mean_squared_error,
        "mae": reference.mean_absolute_error,
        "r2": reference.r2_score,
    }
    expected = {name: function(true, guess) for name, function in functions.items()}
    expected |= {f"baseline_{name}": function(true, np.full(50, 0.3)) for name, function in functions.items()}
    assert scored(quantity_metrics(0.3), guess, true) == pytest.approx(expected)


def test_an_undefined_score_is_not_made_up():
    assert math.isnan(scored(class_metrics(TWO), [[0.0, 1.0]], [1])["roc_auc"])


def test_an_unseen_label_is_wrong_and_has_no_loss():
    logits, true = torch.tensor([[0.0, 1.0], [0.0, 1.0]]), torch.tensor([1, UNSEEN])
    assert scored(class_metrics(TWO), logits, true)["accuracy"] == 0.5
    assert confusion_chart(TWO, logits, true)["counts"] == [[0, 0, 0], [0, 1, 0], [0, 1, 0]]
    with torch.no_grad():
        loss = ClassLoss(TWO)(logits, true)
    assert (loss.count, loss.value) == (1, pytest.approx(math.log1p(math.exp(-1))))


@pytest.mark.parametrize("raw", ["balanced", "fraud:9", '{"fraud": 18, "ok": 2}'])
def test_class_weights_average_one_over_the_training_rows(raw):
    loss = ClassLoss(TWO, validate(SupervisedSettings, {"class_weight": raw}).class_weight)
    each = [float(loss(torch.zeros(1, 2), torch.tensor([label])).value) / math.log(2) for label in (0, 1)]
    assert each == pytest.approx([5, 5 / 9])
