"""What differs between the problems that the text task learns. Here are the two with one value for each row."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from wellcar.engine.review import Scored
from wellcar.engine.task import Loss, Metric
from wellcar.journal.sections import Section
from wellcar.tasks import review, scores
from wellcar.tasks.labels import NO_LABEL, check_labels, count_labels, encode_labels
from wellcar.tasks.scores import Array
from wellcar.tasks.tabular.columns import Spelling, read_target
from wellcar.tasks.text.settings import TextSettings


class Problem(Protocol):
    def head(self) -> tuple[str, list[str]]:
        """transformers' name for the problem, and a name for each of the network's outputs."""

    def encode(self, tables: Sequence[pa.Table], channel: str) -> Array:
        """Check a channel's target column, and give an item for each row."""

    def strata(self, encoded: Array) -> Array:
        """For each row, the group of which validation takes a like share, or NO_LABEL."""

    def collate(self, encoded: Sequence[Any]) -> torch.Tensor: ...

    def loss(self, logits: torch.Tensor, target: torch.Tensor) -> Loss: ...

    def metrics(self) -> Mapping[str, Metric]: ...

    def chart(self, output: torch.Tensor, target: torch.Tensor) -> Mapping[str, Any]: ...

    def predictions(self, logits: torch.Tensor) -> dict[str, Any]: ...

    def review(self, scored: Scored, show: review.Show) -> Iterator[Section]: ...


def problem_of(state: Mapping[str, Any]) -> str:
    """The first release knew only classes, and its states do not say so."""
    return str(state.get("problem", "classification"))


class Classes:
    def __init__(self, state: Mapping[str, Any], settings: TextSettings) -> None:
        self.state, self.settings = state, settings

    def head(self) -> tuple[str, list[str]]:
        scores.check_threshold(self.state, self.settings.threshold)
        return "single_label_classification", self.state["classes"]

    def encode(self, tables: Sequence[pa.Table], channel: str) -> Array:
        classes, missing = self.state["classes"], self.settings.missing
        counts: Counter[str] = Counter()
        for table in tables:
            counts.update(count_labels(table[0], missing))
        check_labels(counts, classes, channel)
        return np.concatenate([encode_labels(table[0], classes, missing) for table in tables])

    def strata(self, encoded: Array) -> Array:
        return encoded

    def collate(self, encoded: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(encoded)

    def loss(self, logits: torch.Tensor, target: torch.Tensor) -> Loss:
        return self._loss(logits, target)

    def metrics(self) -> Mapping[str, Metric]:
        return scores.class_metrics(self.state, self.settings.threshold)

    def chart(self, output: torch.Tensor, target: torch.Tensor) -> Mapping[str, Any]:
        return scores.confusion_chart(self.state, output, target, self.settings.threshold)

    def predictions(self, logits: torch.Tensor) -> dict[str, Any]:
        return scores.class_predictions(self.state, logits, self.settings.threshold)

    def review(self, scored: Scored, show: review.Show) -> Iterator[Section]:
        return review.of_classes(self.state, self.settings.threshold, scored, show)

    @cached_property
    def _loss(self) -> scores.ClassLoss:
        return scores.ClassLoss(self.state, self.settings.class_weight, self.settings.label_smoothing)


class Quantity:
    """The network learns the target in standard deviations from its mean, so that one learning rate suits any unit."""

    def __init__(self, state: Mapping[str, Any], settings: TextSettings) -> None:
        self.state, self.settings = state, settings
        self.mean, self.scale = float(state["target_mean"]), float(state["target_scale"])

    def head(self) -> tuple[str, list[str]]:
        scores.check_threshold(self.state, self.settings.threshold)
        return "regression", [self.state["target"]]

    def encode(self, tables: Sequence[pa.Table], channel: str) -> Array:
        values = read_quantities(tables, self.state, self.settings)
        absent = int(np.isnan(values).sum())
        check_labels({"": absent, "value": len(values) - absent}, ["value"], channel)
        return values

    def strata(self, encoded: Array) -> Array:
        return np.where(np.isnan(encoded), NO_LABEL, 0)

    def collate(self, encoded: Sequence[Any]) -> torch.Tensor:
        return torch.tensor([(value - self.mean) / self.scale for value in encoded])

    def loss(self, logits: torch.Tensor, target: torch.Tensor) -> Loss:
        output = logits.float().squeeze(1)
        return Loss(functional.mse_loss(output, target), None, self._unscaled(output), self._unscaled(target))

    def metrics(self) -> Mapping[str, Metric]:
        return scores.quantity_metrics(self.state["data"]["target_mean"])

    def chart(self, output: torch.Tensor, target: torch.Tensor) -> Mapping[str, Any]:
        return scores.residual_chart(output, target)

    def predictions(self, logits: torch.Tensor) -> dict[str, Any]:
        return {"prediction": self._unscaled(logits.squeeze(1)).numpy()}

    def review(self, scored: Scored, show: review.Show) -> Iterator[Section]:
        return review.of_quantity(self.state["data"]["target_mean"], scored, show)

    def _unscaled(self, values: torch.Tensor) -> torch.Tensor:
        return values.detach().double() * self.scale + self.mean


def read_quantities(tables: Sequence[pa.Table], state: Mapping[str, Any], settings: TextSettings) -> Array:
    """NaN for a row without one."""
    spelling = Spelling(decimal=settings.decimal, missing=settings.missing)
    return np.concatenate([read_target(table, state, spelling)[0] for table in tables])
