"""Losses, scores and charts for classes and for quantities. Each score has a baseline: what a constant guess gets.

A score that the rows leave undefined, such as ROC AUC on one class, is NaN.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from wellcar.base.errors import UserError
from wellcar.engine.evaluate import needs_only
from wellcar.engine.task import Loss, Metric
from wellcar.tasks.labels import find_class

Array = npt.NDArray[Any]
Score = Callable[[Array, Array], float]

_CHART_CLASSES = 30
_CHART_POINTS = 2000


class ClassLoss:
    """Cross-entropy. Weights are scaled to average 1 over the training rows, so it stays a mean over samples."""

    def __init__(
        self,
        state: Mapping[str, Any],
        class_weight: str | Mapping[str, float] | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        self.label_smoothing = label_smoothing
        self.weights: torch.Tensor | None = None
        if class_weight:
            counts = np.maximum(state["class_counts"], 1)
            weights = 1 / counts
            if not isinstance(class_weight, str):
                weights = np.ones(len(counts))
                for label, weight in class_weight.items():
                    weights[find_class(state["classes"], label, "class_weight")] = weight
            self.weights = torch.tensor(weights / np.average(weights, weights=counts), dtype=torch.float32)

    def __call__(self, logits: torch.Tensor, target: torch.Tensor) -> Loss:
        logits, training = logits.float(), torch.is_grad_enabled()
        if self.weights is not None:
            self.weights = self.weights.to(logits.device)
        smoothing = self.label_smoothing if training else 0.0
        reduction = "mean" if training and self.weights is None else "sum"
        total = functional.cross_entropy(logits, target, self.weights, reduction=reduction, label_smoothing=smoothing)
        if training:
            return Loss(total if reduction == "mean" else total / len(target), None, logits, target)
        # Only scored rows can have a label that training never saw. They have no loss.
        count = (target >= 0).sum()
        return Loss(total / count.clamp(min=1), count, logits, target)


def condensed(output: torch.Tensor) -> torch.Tensor:
    """Of the logits of more than two classes, the built-in scores and chart need only which is the largest."""
    return output.argmax(1) if output.ndim == 2 and output.shape[1] > 2 else output


def check_threshold(state: Mapping[str, Any], threshold: float | None) -> None:
    if threshold is not None and len(state["classes"] or ()) != 2:
        found = f"there are {len(state['classes']):,}" if state["classes"] else "this model predicts a quantity"
        raise UserError(
            f"Setting threshold needs two classes, but {found}. Leave it out. --threshold None clears a saved one."
        )


def margins(state: Mapping[str, Any], logits: torch.Tensor, target: Any) -> tuple[torch.Tensor, Any]:
    """Of two classes, the log odds of the positive one, and which rows have it."""
    positive = state["classes"].index(state["positive_class"])
    return logits[:, positive].double() - logits[:, 1 - positive], target == positive


def guesses(state: Mapping[str, Any], output: torch.Tensor, threshold: float | None) -> torch.Tensor:
    """`output` may be condensed."""
    if threshold is None:
        return output if output.ndim == 1 else output.argmax(1)
    positive = state["classes"].index(state["positive_class"])
    return torch.where(output.float().softmax(1)[:, positive] >= threshold, positive, 1 - positive)


def class_metrics(state: Mapping[str, Any], threshold: float | None = None) -> dict[str, Metric]:
    commonest = int(np.argmax(state["class_counts"]))
    metrics = _with_baselines(
        {"accuracy": _accuracy, "macro_f1": _macro_f1},
        lambda logits, target: (guesses(state, logits, threshold), target),
        commonest,
    )
    if len(state["classes"]) == 2:
        metrics |= _with_baselines(
            {"roc_auc": roc_auc, "average_precision": _average_precision}, partial(margins, state), 0
        )
    return {name: needs_only(condensed)(metric) for name, metric in metrics.items()}


def quantity_metrics(mean: float) -> dict[str, Metric]:
    """`mean` is that of the training targets."""
    scores = {"rmse": _rmse, "mae": _mae, "r2": _r2}
    return {**_with_baselines(scores, lambda out, true: (out.double(), true.double()), mean)}


def class_predictions(state: Mapping[str, Any], logits: torch.Tensor, threshold: float | None = None) -> dict[str, Any]:
    classes, probabilities = state["classes"], logits.float().softmax(1).cpu().numpy()
    chosen = probabilities.argmax(1) if threshold is None else guesses(state, logits, threshold).tolist()
    return {
        "prediction": [classes[index] for index in chosen],
        **{f"probability_{label}": probabilities[:, index] for index, label in enumerate(classes)},
    }


def confusion_chart(
    state: Mapping[str, Any], output: torch.Tensor, target: torch.Tensor, threshold: float | None = None
) -> dict[str, Any]:
    """The commonest classes have a row each. The rest, and labels that training never saw, share one."""
    shown = np.sort(np.argsort(-np.array(state["class_counts"]), kind="stable")[:_CHART_CLASSES])
    slots = np.full(len(state["classes"]) + 1, len(shown))
    slots[shown] = np.arange(len(shown))
    true, guessed = slots[target.clamp(min=-1).numpy()], slots[guesses(state, output, threshold).numpy()]
    labels = [state["classes"][index] for index in shown]
    if max(true.max(), guessed.max()) == len(shown):
        labels.append("(other)")
    counts = np.bincount(true * len(labels) + guessed, minlength=len(labels) ** 2).reshape(len(labels), -1)
    return {"type": "confusion", "labels": labels, "counts": counts.tolist()}


def residual_chart(output: torch.Tensor, target: torch.Tensor) -> dict[str, Any]:
    step = math.ceil(len(target) / _CHART_POINTS)
    return {"type": "residuals", "actual": target[::step].tolist(), "predicted": output[::step].tolist()}


def _with_baselines(
    scores: Mapping[str, Score], view: Callable[[Any, Any], tuple[Any, Any]], guess: float
) -> dict[str, Callable[[Any, Any], float]]:
    def compute(score: Score, constant: bool, output: torch.Tensor, target: torch.Tensor) -> float:
        guessed, true = (part.numpy() for part in view(output, target))
        return float(score(np.full(len(true), guess) if constant else guessed, true))

    return {
        f"{prefix}{name}": partial(compute, score, bool(prefix))
        for name, score in scores.items()
        for prefix in ("", "baseline_")
    }


def _accuracy(guessed: Array, true: Array) -> float:
    return float(np.mean(guessed == true))


def _macro_f1(guessed: Array, true: Array) -> float:
    """Over the classes that occur or are guessed."""
    classes, both = np.unique(np.concatenate([guessed, true]), return_inverse=True)
    hits = np.bincount(both[: len(true)][guessed == true], minlength=len(classes))
    return float(np.mean(2 * hits / np.bincount(both)))


def ranked_counts(score: Array, positive: Array) -> tuple[Array, Array]:
    """How many positives and negatives have each distinct score, from the highest down."""
    _, rank = np.unique(-score, return_inverse=True)
    return np.bincount(rank, positive), np.bincount(rank, ~positive)


def roc_auc(score: Array, positive: Array) -> float:
    if positive.all() or not positive.any():
        return math.nan
    hits, misses = ranked_counts(score, positive)
    return float(np.sum(misses * (np.cumsum(hits) - hits / 2)) / (hits.sum() * misses.sum()))


def _average_precision(score: Array, positive: Array) -> float:
    if not positive.any():
        return math.nan
    hits, misses = ranked_counts(score, positive)
    return float(np.sum(hits * np.cumsum(hits) / np.cumsum(hits + misses)) / hits.sum())


def _rmse(guessed: Array, true: Array) -> float:
    return math.sqrt(np.mean((guessed - true) ** 2))


def _mae(guessed: Array, true: Array) -> float:
    return float(np.mean(np.abs(guessed - true)))


def _r2(guessed: Array, true: Array) -> float:
    return float(1 - np.mean((guessed - true) ** 2) / true.var()) if np.ptp(true) else math.nan
