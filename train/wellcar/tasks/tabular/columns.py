"""Tell what each column holds, the target too, and parse it as that."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from wellcar.base.console import say, warn
from wellcar.base.errors import UserError
from wellcar.data.tables.cells import (
    CURRENCIES,
    Flags,
    Floats,
    as_array,
    as_numbers,
    as_text,
    find_unit,
    has_leading_zeros,
    is_number_type,
    without_missing,
)
from wellcar.data.tables.dates import as_seconds, is_date, numbers_as_seconds
from wellcar.data.tables.names import listing, name_key
from wellcar.data.tables.origin import origin, place
from wellcar.tasks.labels import MAX_CLASSES, NO_LABEL, encode_labels, fit_classes, label_key
from wellcar.tasks.tabular.settings import TabularSettings

FEW_VALUES = 20
# Programs write the largest float for infinity, and its square would overflow.
_INFINITE = 1e100
_DATE_NAME = re.compile(r"(?<!to )\b(date|datetime|timestamp|dob|birthday|birthdate|fecha)\b|datum\b|ed (at|on)$")
_CLASS_NAME = re.compile(r"(class|label|category|cluster)( (id|index|idx))?")


class Kind(TypedDict):
    type: Literal["number", "date", "category"]
    unit: str | None


NUMBER = Kind(type="number", unit=None)
CATEGORY = Kind(type="category", unit=None)
DATE = Kind(type="date", unit=None)


@dataclass(frozen=True)
class Spelling:
    """How values are written, where a file does not show it itself."""

    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] | None = None

    def of(self, batch: pa.Table) -> "Spelling":
        source = origin(batch)
        day_first = self.day_first if source.day_first is None else source.day_first
        return replace(self, decimal=source.decimal or self.decimal, day_first=day_first)


def infer_kind(name: str, column: Any, missing: Sequence[str] | None, doubts: dict[str, str]) -> Kind | None:
    """None while there is no value to go by. It looks at text, so that every format gives the same answer.

    If a column that is mostly digits is not read as numbers, `doubts` gets the reason.
    """
    text = without_missing(as_text(column), missing).drop_null()
    if not len(text):
        return None
    distinct = text.unique()
    bad = unreadable_numbers(text, None)
    if not bad.any() and not has_leading_zeros(distinct):
        # 45322 could be a price. Only the name can say that it is a day.
        if not _DATE_NAME.search(words_of(name)) or np.isnan(numbers_as_seconds(distinct)).any():
            return NUMBER
        say(f"Column {name!r} is read as dates that were saved as numbers. --numeric reads it as plain numbers.")
        return DATE
    if not bad.any():
        doubts[name] = "leading zeros. --numeric reads it as numbers"
        return CATEGORY
    if _are_dates(text):
        return DATE
    unit = find_unit(text)
    # A few values such as 1A and 2A are names, not amperes.
    if unit and unit.isalpha() and len(distinct) <= FEW_VALUES and f" {unit}" not in distinct[0].as_py():
        unit = None
    if unit:
        bad = unreadable_numbers(text, unit)
    # A slip in a column of quantities is refused when it is parsed. Among a few values, `3+` is just one more.
    if not bad.any() or (bad.mean() <= 0.1 and (len(distinct) > FEW_VALUES or bad.sum() == 1)):
        return Kind(type="number", unit=unit)
    if bad.mean() <= 0.5:
        odd = listing(text.filter(bad).unique().to_pylist(), 3)
        doubts[name] = f"{odd} among its numbers. See --numeric and --missing"
    return CATEGORY


def numeric_kind(text: pa.Array, missing: Sequence[str] | None) -> Kind:
    """For a column that the setting `numeric` names. Dates that are written out must still be parsed as dates."""
    present = without_missing(text, missing).drop_null()
    if len(present) and unreadable_numbers(present, None).any() and _are_dates(present):
        return DATE
    return Kind(type="number", unit=find_unit(text))


def _are_dates(text: pa.Array) -> bool:
    some = text[:: max(1, len(text) // 100)]
    written = np.array([is_date(value) for value in some.to_pylist()])
    # A spreadsheet writes a date whose cell has lost its format as a number.
    return bool(written.any() and np.mean(written | ~np.isnan(numbers_as_seconds(some))) >= 0.9)


def words_of(name: str) -> str:
    """`orderDate` and `ORDER_DATE` are both `order date`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower()


def unreadable_numbers(text: pa.Array, unit: str | None) -> Flags:
    """With either decimal mark."""
    bad = as_numbers(text, "point", (), unit)[1]
    return bad & as_numbers(text, "comma", (), unit)[1] if bad.any() else bad


def parse(batch: pa.Table, kinds: Mapping[str, Kind], spelling: Spelling) -> dict[str, pa.Array]:
    """Numbers and dates become float64. Categories become text, unless they came as numbers."""
    spelling, parsed = spelling.of(batch), {}
    for name, kind in kinds.items():
        if kind["type"] != "category":
            parsed[name] = pa.array(parse_values(batch, name, kind, spelling))
        else:
            parsed[name] = as_array(batch[name]) if is_number_type(batch[name].type) else as_text(batch[name])
    return parsed


def parse_values(batch: pa.Table, name: str, kind: Kind, spelling: Spelling, fix: str = "--categorical") -> Floats:
    """NaN where a value is missing or infinite. `spelling` is the batch's own."""
    column = batch[name]
    if kind["type"] == "date":
        values, bad = as_seconds(column, spelling.day_first, spelling.missing)
    else:
        values, bad = as_numbers(column, spelling.decimal, spelling.missing, kind["unit"])
    # A currency sign is only a cell's format. Another unit that training did not have could be another scale.
    if bad.any() and kind == NUMBER and (sign := find_unit(as_text(column))) in CURRENCIES:
        values, bad = as_numbers(column, spelling.decimal, spelling.missing, sign)
    if bad.any():
        row = int(bad.argmax())
        cell = as_text(column)[row : row + 1]
        problem = _problem(cell, kind, spelling, fix)
        raise UserError(f"{place(batch, row)}: column {name!r} has {listing(cell.to_pylist())}, {problem}")
    return np.where(infinite, np.nan, values) if (infinite := np.abs(values) > _INFINITE).any() else values


def _problem(cell: pa.Array, kind: Kind, spelling: Spelling, fix: str) -> str:
    if kind["type"] == "date" and is_date(cell[0].as_py()):
        cause = "could be day first or month first" if spelling.day_first is None else "has day and month the other way"
        return f"which {cause}. Write dates as 2024-01-31, or train with --day_first true or false."
    if kind["type"] == "number" and not unreadable_numbers(cell, kind["unit"]).any():
        cause = (
            "could be decimal or could group thousands" if spelling.decimal is None else "is unlike the file's others"
        )
        return f"whose comma {cause}. Write plain numbers, or train with --decimal comma or --decimal point."
    if kind["type"] == "date" and not unreadable_numbers(cell, None).any():
        fix = "--numeric"
    return f"which is not a {kind['type']}. Correct it, or train with --missing if it means no value, or with {fix}."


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
            _warn_of_stray_words(name, text)
    if problem == "classification":
        return {"problem": problem, **fit_classes(counts, settings.positive_class)}
    if distinct == 1:
        raise UserError(f"The target {name!r} is {labels[0]} in every row. Check the data and the target.")
    for setting in ("class_weight", "positive_class"):
        if getattr(settings, setting) is not None:
            raise UserError(f"Setting {setting} is for classes, but {name!r} is read as a quantity. See --problem.")
    return {"problem": problem, "classes": None, "target_unit": unit}


def _warn_of_stray_words(name: str, labels: pa.Array) -> None:
    bad = unreadable_numbers(labels, None) if len(labels) else np.zeros(0, bool)
    if 0 < 3 * bad.sum() < len(bad) and (as_numbers(labels.filter(~bad))[0] % 1 > 0).any():
        warn(
            f"The target {name!r} is read as classes, as it has {listing(labels.filter(bad).to_pylist(), 3)} among its "
            "amounts. If that means no value, give it as --missing. Otherwise give --problem classification."
        )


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
