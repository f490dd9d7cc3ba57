"""Tell from the training labels what kind of problem they pose, and refuse the kinds that the task cannot learn."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from wellcar.base.console import say, warn
from wellcar.base.errors import UserError
from wellcar.data.tables.cells import as_text, find_unit
from wellcar.data.tables.names import listing
from wellcar.tasks import label_lists
from wellcar.tasks.detect import is_prose
from wellcar.tasks.labels import count_labels, name_classes, tagging_refusal
from wellcar.tasks.tabular.columns import FEW_VALUES, fit_target, unreadable_numbers
from wellcar.tasks.text.label_sets import LabelSets, Notation
from wellcar.tasks.text.problems import read_quantities
from wellcar.tasks.text.settings import TextSettings

Cells = Sequence[str | None]


def fit_problem(tables: Sequence[pa.Table], sample: Mapping[str, Cells], settings: TextSettings) -> dict[str, Any]:
    """`tables` hold the target column alone, and `sample` the first cells of every column."""
    name = tables[0].column_names[0]
    counts: Counter[str] = Counter()
    for table in tables:
        counts.update(count_labels(table[name], settings.missing))
    labels = list(filter(None, counts))
    if not labels:
        raise UserError(f"The training data has no labels in {name!r}. Check the data and the target.")
    if settings.problem == "multi_label" or settings.label_separator:
        _refuse_structures(name, labels, sample)
        return _fit_label_sets(tables, labels, settings)
    if settings.problem == "auto" and _share_of_numbers(labels) < 1:
        _refuse_structures(name, labels, sample)
        if label_lists.are_bracketed(labels) or label_lists.find_separator(labels):
            return _fit_label_sets(tables, labels, settings)
        _refuse_free_text(name, labels, counts.total() - counts[""])
    as_for_tables: Any = settings
    state = {"target": name, **fit_target(name, counts, as_for_tables)}
    return _fit_classes(state) if state["classes"] else _fit_quantity(state, tables, settings)


def _share_of_numbers(labels: list[str]) -> float:
    """`1,5` and `1,500,000` are numbers, though they look like lists."""
    text = pa.array(labels)
    return float(1 - unreadable_numbers(text, find_unit(text)).mean())


def _refuse_structures(name: str, labels: list[str], sample: Mapping[str, Cells]) -> None:
    if label_lists.are_nested(labels):
        raise UserError(
            f"The target {name!r} holds objects or nested lists, as in {listing(labels, 1)}. The text task does not "
            f"support span tagging, question answering or sequence-to-sequence data. {label_lists.OWN_CODE}"
        )
    inputs = [cells for column, cells in sample.items() if column != name]
    if label_lists.are_span_tags(labels) or label_lists.is_tagging(sample[name], inputs):
        raise tagging_refusal(labels)


def _refuse_free_text(name: str, labels: list[str], rows: int) -> None:
    sentences = 2 * len(labels) > rows and is_prose(labels[:1000])
    if sentences or (len(labels) > max(FEW_VALUES, 0.9 * rows) and _share_of_numbers(labels) < 0.9):
        raise UserError(
            f"The target {name!r} is text that differs from row to row: {listing(labels, 2)}. That is sequence-to-"
            "sequence data, as in translation or summaries, which the text task does not support. "
            f"{label_lists.OWN_CODE} --task lm learns it from columns named prompt and completion. If these are "
            "classes after all, give --problem classification."
        )


def _fit_classes(state: dict[str, Any]) -> dict[str, Any]:
    classes = state["classes"]
    say(f"Classification of {state['target']!r} into {len(classes):,} classes: {listing(classes)}.")
    if len(classes) > 2 and _share_of_numbers(classes) == 1:
        say("If those numbers are amounts or scores, give --problem regression.")
    elif any("|" in label or ";" in label for label in classes):
        say("If those are lists of labels, give --problem multi_label.")
    elif len({tuple(sorted(label.split())) for label in classes}) < len({tuple(label.split()) for label in classes}):
        say("Some differ only in the order of their words. If each word is a label, give --label_separator space.")
    return {**state, "data": {}}


def _fit_quantity(state: dict[str, Any], tables: Sequence[pa.Table], settings: TextSettings) -> dict[str, Any]:
    if settings.label_smoothing:
        raise UserError(
            f"Setting label_smoothing is for classes, but {state['target']!r} is read as a quantity. See --problem."
        )
    values = read_quantities(tables, state, settings)
    low, high, mean = np.nanmin(values), np.nanmax(values), float(np.nanmean(values))
    say(
        f"Regression of {state['target']!r}, from {low:g} to {high:g}. If those numbers are codes, give "
        "--problem classification, or multi_label for lists of them."
    )
    scaling = {"target_mean": mean, "target_scale": float(np.nanstd(values)) or 1.0}
    return {**state, **scaling, "model_format": 2, "data": {"target_mean": mean}}


def _fit_label_sets(tables: Sequence[pa.Table], labels: list[str], settings: TextSettings) -> dict[str, Any]:
    name = tables[0].column_names[0]
    if settings.positive_class is not None:
        raise UserError(f"Setting positive_class needs two classes, but {name!r} holds lists of labels. Leave it out.")
    notation = _notation(labels, settings.label_separator)
    counts, rows = Counter[str](), 0
    for cell, count in Counter(cell for table in tables for cell in as_text(table[name]).to_pylist()).items():
        if (found := notation.read(cell, settings.missing)) is not None:
            counts.update(dict.fromkeys(found, count))
            rows += count
    if not counts:
        raise UserError(f"The training data has no labels in {name!r}, only empty lists. Check the data.")
    fractions = any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", label) for label in counts)
    if settings.problem == "auto" and fractions and _share_of_numbers(list(counts)) == 1:
        raise UserError(
            f"The target {name!r} holds lists of amounts, as in {listing(labels, 1)}, but the text task predicts "
            f"one quantity. {label_lists.OWN_CODE} If they are labels, give --problem multi_label."
        )
    classes, sizes = name_classes(counts)
    data = {"label_separator": notation.separator, "label_flags": notation.flags, "labelled_rows": rows}
    state = {"problem": "multi_label", "classes": classes, "class_counts": sizes, "positive_class": None, "data": data}
    LabelSets(state, settings).positive_weights()  # A weight for a label that does not exist is refused at once.
    say(
        f"Several labels for each row of {name!r}, {sum(sizes) / rows:.2g} on average, of {len(classes):,}: "
        f"{listing(classes)}. If each different list is one class, give --problem classification."
    )
    if max(len(notation.read(label, settings.missing) or ()) for label in labels) < 2:
        warn(f"No row of {name!r} has more than one label. If something else joins them, give --label_separator.")
    return {**state, "model_format": 2}


def _notation(labels: list[str], given: str | None) -> Notation:
    if label_lists.are_bracketed(labels):
        return Notation(None, label_lists.flag_count(labels))
    present = (mark for mark in label_lists.SEPARATORS if any(mark in label for label in labels))
    return Notation(given or label_lists.find_separator(labels) or next(present, "|"))
