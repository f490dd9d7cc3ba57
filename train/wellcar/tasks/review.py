"""What the report says of a model for classes or a quantity, from its outputs for the scored rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wellcar.base.console import warn
from wellcar.engine.review import Scored
from wellcar.engine.task import Metric
from wellcar.journal import sections
from wellcar.journal.sections import Section
from wellcar.tasks import scores
from wellcar.tasks.scores import Array

Show = Callable[[Sequence[int]], tuple[list[str], list[list[str]]]]
"""Gives a header and the cells that tell a person which samples these indices of the scored set are."""

_WORST_ROWS = 10
_RUN_AGAIN = 200
_MOST_CLASSES = 30
_CURVE_POINTS = 200
_FEW_ROWS = 5000
_RESAMPLES = 200
# Standard errors, for 95% on both sides and on one.
_BOTH_SIDES, _ONE_SIDE = 1.96, 1.645


def of_classes(state: Mapping[str, Any], threshold: float | None, scored: Scored, show: Show) -> Iterator[Section]:
    if scored.output is None:
        return
    true, guessed = scored.target.numpy(), scores.guesses(state, scored.output, threshold).numpy()
    names, doubt = [*state["classes"], "(not in training)"], (guessed != true).astype(float)
    if len(state["classes"]) == 2:
        margin, positive = (part.numpy() for part in scores.margins(state, scored.output, scored.target))
        doubt *= 1 + np.abs(margin)
        _judge_ranking(scored, margin, positive)
        yield from _curves(state["positive_class"], margin, positive, scored.name)
    else:
        _judge_guesses(scored, guessed, true, int(np.argmax(state["class_counts"])))
    yield from ranges(scores.class_metrics(state, threshold), scored)
    how = f"A row is taken for {state['positive_class']!r} from a probability of {threshold}." if threshold else ""
    yield _each_class(names, guessed, true, scored.name, how)
    if doubt.any():
        mistakes = int(np.count_nonzero(doubt))
        which = "The most confident"
        if len(state["classes"]) > 2 and scored.run_again and scored.go_on():
            doubt = _confidence(scored.run_again, _largest(doubt, _RUN_AGAIN), len(doubt))
            which += f" among {_RUN_AGAIN}" * (mistakes > _RUN_AGAIN)
        elif len(state["classes"]) > 2:
            which = "Some"
        rows = _largest(doubt)
        header, cells = show(rows)
        labels = [[names[max(-1, true[row])], names[guessed[row]]] for row in rows]
        note = f"{which} of the {mistakes:,} mistake{'s' * (mistakes > 1)} in {len(true):,} rows."
        yield worst_rows(scored, ["true", "predicted", *header], labels, cells, note)


def of_quantity(mean: float, scored: Scored, show: Show) -> Iterator[Section]:
    """`mean` is that of the training targets."""
    if scored.output is None:
        return
    true, guessed = scored.target.double().numpy(), scored.output.double().numpy()
    errors, blind = (guessed - true) ** 2, (mean - true) ** 2
    # One wild row can make a large gain look uncertain.
    if errors.mean() > 0.8 * blind.mean() and not clearly_positive(blind - errors):
        warn_of_no_skill(scored, "rmse", "always guessing the mean")
    _compare_with_validation(scored, "rmse", errors)
    yield from ranges(scores.quantity_metrics(mean), scored)
    rows = _largest(np.nan_to_num(errors, nan=np.inf))
    header, cells = show(rows)
    values = [[true[row], guessed[row]] for row in rows]
    yield worst_rows(scored, ["true", "predicted", *header], values, cells, "These have the largest errors.")


def worst_rows(
    scored: Scored, header: list[str], results: Sequence[Sequence[Any]], cells: Sequence[Sequence[str]], note: str
) -> Section:
    rows = [[*result, *shown] for result, shown in zip(results, cells, strict=True)]
    return sections.table(f"The worst rows: {scored.name}", header, rows, note)


def ranges(metrics: Mapping[str, Metric], scored: Scored) -> Iterator[Section]:
    """Where each score would fall on other rows of the same kind, by the bootstrap."""
    count = len(scored.target)
    if count > _FEW_ROWS:
        return
    picks = torch.from_numpy(np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)))
    rows: list[list[str | float]] = []
    for name, metric in metrics.items():
        if name.startswith("baseline_") or not callable(metric):
            continue
        if not math.isfinite(value := metric(scored.output, scored.target)):
            continue
        if name == "accuracy":
            low, high = _wilson(value, count)
        else:
            found = [metric(scored.output[pick], scored.target[pick]) for pick in picks]
            low, high = np.quantile([value, *filter(math.isfinite, found)], [0.025, 0.975])
        rows.append([name, value, low, high] if low < high else [name, value, "unknown", "unknown"])
    note = f"On another {count:,} rows like these, a score would lie in its range about 19 times in 20."
    if scored.name == "validation":
        note += " These rows also chose the best epoch, so they flatter the model a little."
    yield sections.table(f"How sure the scores are: {scored.name}", ["score", "value", "from", "to"], rows, note)


def clearly_positive(gains: Array) -> bool:
    """Whether the mean is above what chance would give."""
    return bool(gains.mean() > _ONE_SIDE * gains.std() / math.sqrt(len(gains)))


def warn_of_no_skill(scored: Scored, score: str, guess: str) -> None:
    prefix = "test" if scored.name == "test" else "val"
    value, baseline = (scored.metrics.get(f"{prefix}_{kind}{score}", math.nan) for kind in ("", "baseline_"))
    warn(
        f"The model is not clearly better than its baseline: {prefix}_{score} is {value:.4g} on {len(scored.target):,} "
        f"rows, and {guess} gets {baseline:.4g}. Check the target and the inputs that were left out, or train on more."
    )


def _judge_ranking(scored: Scored, margin: Array, positive: Array) -> None:
    """By ROC AUC, since a useful model of a rare class may be no more accurate than a constant."""
    if positive.all() or not positive.any():
        return
    by_chance = math.sqrt((len(positive) + 1) / (12 * int(positive.sum()) * int((~positive).sum())))
    if scores.roc_auc(margin, positive) < min(0.9, 0.5 + _ONE_SIDE * by_chance):
        warn_of_no_skill(scored, "roc_auc", "a blind guess")
    _compare_with_validation(scored, "accuracy", None)


def _judge_guesses(scored: Scored, guessed: Array, true: Array, commonest: int) -> None:
    """Rare classes count too: with class weights, a useful model may be less accurate than a constant."""
    _, kind, sizes = np.unique(true, return_inverse=True, return_counts=True)
    hits = (guessed == true).astype(float)
    balanced = (hits - 1 / len(sizes)) / sizes[kind]
    if hits.mean() < 1 and not clearly_positive(hits - (true == commonest)) and not clearly_positive(balanced):
        warn_of_no_skill(scored, "accuracy", "always guessing the commonest class")
    _compare_with_validation(scored, "accuracy", None)


def _compare_with_validation(scored: Scored, score: str, squared_errors: Array | None) -> None:
    if scored.name != "test" or (expected := scored.metrics.get(f"val_{score}")) is None:
        return
    found = scored.metrics.get(f"test_{score}", math.nan)
    if squared_errors is None:
        far_worse = _wilson(found, len(scored.target))[1] < expected - 0.1
    else:
        far_worse = found > 1.5 * expected and clearly_positive(squared_errors - expected**2)
    if far_worse:
        warn(
            f"test_{score} is {found:.4g}, far worse than val_{score}, which is {expected:.4g}. The test rows differ "
            "from the training rows, or validation is too much like training. Go by the test score."
        )


def _curves(label: str, margin: Array, positive: Array, name: str) -> Iterator[Section]:
    if positive.all() or not positive.any():
        return
    hits, misses = map(np.cumsum, scores.ranked_counts(margin, positive))
    recall, alarms = hits / hits[-1], misses / misses[-1]
    # Evenly along the ROC curve, so that a rare class's steep start is not lost.
    shown = np.unique(np.searchsorted(recall + alarms, np.linspace(0, 2, _CURVE_POINTS)).clip(max=len(hits) - 1))
    points, axes = [(0.0, 0.0), *zip(alarms[shown], recall[shown], strict=True)], ("false alarm rate", "recall")
    yield sections.curve(f"ROC curve: {name}", axes, points, (0, 1), f"The positive class is {label!r}.")
    precision, share = hits / (hits + misses), float(positive.mean())
    points = [(0.0, precision[0]), *zip(recall[shown], precision[shown], strict=True)]
    yield sections.curve(f"Precision and recall: {name}", ("recall", "precision"), points, (share, share))
    rows = []
    for threshold in (0.1, 0.3, 0.5, 0.7, 0.9):
        chosen = margin >= math.log(threshold / (1 - threshold))
        right = np.count_nonzero(chosen & positive)
        rows.append([threshold, chosen.sum(), right / chosen.sum() if chosen.any() else "", right / positive.sum()])
    note = f"With --threshold, predict answers {label!r} from that probability up."
    yield sections.table(f"Thresholds: {name}", ["threshold", "rows chosen", "precision", "recall"], rows, note)


def _each_class(names: list[str], guessed: Array, true: Array, name: str, how: str) -> Section:
    true = np.where(true < 0, len(names) - 1, true)
    sizes, chosen, hits = (np.bincount(rows, minlength=len(names)) for rows in (true, guessed, true[true == guessed]))
    present = np.flatnonzero(sizes + chosen)
    f1 = 2 * hits / np.maximum(1, sizes + chosen)
    shown = np.sort(present[np.argsort(2 * hits[present] - sizes[present] - chosen[present])[:_MOST_CLASSES]])
    rows = [
        [names[at], sizes[at], *(hits[at] / of[at] if of[at] else "" for of in (chosen, sizes)), f1[at]] for at in shown
    ]
    note = f"These are the {len(shown)} of {len(present):,} classes with the most errors." * (len(shown) < len(present))
    return sections.table(f"Each class: {name}", ["class", "rows", "precision", "recall", "F1"], rows, note or how)


def _confidence(run_again: Callable[[Sequence[int]], Any], rows: list[int], count: int) -> Array:
    """The probability of the predicted class for these rows, and 0 for the others."""
    confidence = np.zeros(count)
    confidence[rows] = run_again(rows).double().softmax(1).amax(1).numpy()
    return confidence


def _largest(values: Array, most: int = _WORST_ROWS) -> list[int]:
    """Of equal ones a random few, since rows are often sorted."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(values))
    return [int(row) for row in order[np.argsort(-values[order], kind="stable")[:most]]]


def _wilson(share: float, count: int) -> tuple[float, float]:
    """Unlike the bootstrap, it does not take ten right answers of ten for certainty."""
    pull = _BOTH_SIDES**2 / count
    reach = _BOTH_SIDES * math.sqrt(share * (1 - share) / count + pull / (4 * count))
    return (share + pull / 2 - reach) / (1 + pull), min(1.0, (share + pull / 2 + reach) / (1 + pull))
