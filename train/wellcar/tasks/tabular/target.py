"""Decide whether the target is a class or a quantity, and read it as that."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from wellcar.base.errors import UserError
from wellcar.data.tables.cells import as_numbers, find_unit, has_leading_zeros, without_missing
from wellcar.data.tables.names import listing, name_key
from wellcar.tasks.labels import MAX_CLASSES, NO_LABEL, encode_labels, fit_classes, label_key
from wellcar.tasks.tabular.columns import FEW_VALUES, Kind, Spelling, parse_values, unreadable_numbers
from wellcar.tasks.tabular.settings import TabularSettings

_CLASS_NAME = re.compile(r"(class|label|category|cluster)( (id|index|idx))?")


def fit_target(name: str, counts: Counter[str], settings: TabularSettings) -> dict[str, Any]:
    """`counts` may stop short once it has more labels than there can be classes."""
    labels = sorted(filter(None, counts))
    if not labels:
        raise UserError(f"The target column {name!r} has no values. Check that --target names the right column.")
    text = without_missing(pa.array(labels), settings.missing).drop_null()
    distinct, rows = len(set(map(label_key, labels))), counts.total() - counts[""]
    unit = find_unit(text) if distinct > FEW_VALUES or settings.problem == "regression" else None
    problem = settings.problem
    if problem == "auto":
        problem = "regression" if _is_quantity(name, text, unit, distinct, rows) else "classification"
        if problem == "classification" and FEW_VALUES < distinct > 0.9 * rows and distinct <= MAX_CLASSES:
            raise UserError(
                f"The target {name!r} is text, and differs in nearly every row: {listing(labels, 3)}. "
                "Check that --target names the right column, or give --problem classification."
            )
    if problem == "classification":
        return {"problem": problem, **fit_classes(counts, settings.positive_class)}
    if distinct == 1:
        raise UserError(f"The target {name!r} is {labels[0]} in every row. Check the data and the target.")
    for setting in ("class_weight", "positive_class"):
        if getattr(settings, setting) is not None:
            raise UserError(f"Setting {setting} is for classes, but {name!r} is read as a quantity. See --problem.")
    return {"problem": problem, "classes": None, "target_unit": unit}


def read_target(
    batch: pa.Table, state: Mapping[str, Any], spelling: Spelling
) -> tuple[npt.NDArray[Any], npt.NDArray[np.bool_]]:
    """Class indices or quantities, and which rows have one."""
    if state["classes"]:
        labels = encode_labels(batch[state["target"]], state["classes"], spelling.missing)
        return labels, labels != NO_LABEL
    kind = Kind(type="number", unit=state["target_unit"])
    values = parse_values(batch, state["target"], kind, spelling.of(batch), fix="--problem classification")
    return values, ~np.isnan(values)


def _is_quantity(name: str, text: pa.Array, unit: str | None, distinct: int, rows: int) -> bool:
    if distinct <= 2 or not len(text) or has_leading_zeros(text):
        return False
    bad = unreadable_numbers(text, unit)
    values = as_numbers(text)[0]
    codes = 2 * distinct <= rows and (values == np.floor(values)).all()
    if distinct <= FEW_VALUES:
        return not (bad.any() or codes)
    if codes and _CLASS_NAME.fullmatch(name_key(name)) and values.min() in (0, 1) and np.ptp(values) < distinct:
        return False
    # A slip among many numbers is refused when it is parsed, rather than turn them all into classes.
    return bool(bad.mean() <= 0.1)
