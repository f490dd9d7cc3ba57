"""Read a column of any type as text or as numbers."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from wellcar.data.tables.origin import origin

Floats = npt.NDArray[np.float64]
Flags = npt.NDArray[np.bool_]

MISSING = (
    *(
        "na",
        "n/a",
        "n.a.",
        "nan",
        "-nan",
        "nat",
        "null",
        "(null)",
        "none",
        "<na>",
        "\\n",
        "?",
        "-",
        "--",
        "–",
        "—",
        ".",
    ),
    *("#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)
# A whole number as a float or a decimal spells it. Exactly three zeros could be a thousand.
WHOLE = r"^(-?\d+)[.,](?:00?|0{4,})$"
CURRENCIES = (*"$€£¥₹", "R$")
_PADDING = " \t\r\n\0\u00a0\u3000\ufeff"
_PLAIN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_UNIT = re.compile(r"[-+−(]?([$€£¥₹]|R\$)?\s?[-+−]?\d[\d.,'\s]*?\s?([$€£¥₹%]|°?[^\W\d_]{1,8}(?:/[^\W\d_]+)?[²³]?)?\)?")
# A mark followed by exactly three digits could group thousands, so it proves nothing.
_PROOF = (
    r"^[^\pL\d.,]{{0,3}}"
    r"((0|\d{{4,}}){0}\d+|\d[\d{1} \x{{a0}}\x{{202f}}]*{0}(\d\d?|\d{{4,}})|\d+({1}\d{{3}})+({0}\d+|{1}\d{{3}}))"
    r"([^\d.,:/-][^\d,]*|[eE][+-]?\d+|-)?$"
)


def as_text(column: Any) -> pa.Array:
    """Trimmed strings, with null for an empty cell. Numbers are spelled as a CSV would have them: 3, not 3.0."""
    values = as_array(column)
    if pa.types.is_floating(values.type):
        wide = values.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**53))
        digits = pc.if_else(whole, wide, None).cast(pa.int64()).cast(pa.string())
        return pc.if_else(pc.is_nan(wide), None, pc.coalesce(digits, values.cast(pa.string())))
    try:
        return trim(values.cast(pa.string()))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return pa.array([spell(value) for value in values.to_pylist()], pa.string())


def as_array(column: Any) -> pa.Array:
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return from_values(list(column))
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def from_values(values: list[Any]) -> pa.Array:
    """Python values keep their type if they share one, and else become text."""
    kinds = {type(value) for value in values} - {type(None)}
    try:
        if bool not in kinds or len(kinds) == 1:
            return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return pa.array([spell(value) for value in values], pa.string())


def spell(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value and value.encode(errors="replace").decode()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else str(value)


def trim(text: pa.Array) -> pa.Array:
    _, offsets, data = text.buffers()
    if not len(text) or data is None or not data.size:
        return pa.nulls(len(text), pa.string())
    # As signed bytes, padding and all that is not ASCII are at most a space. Most columns have neither.
    if np.frombuffer(data, np.int8).min() <= ord(" "):
        text = pc.utf8_trim(text, _PADDING)
        offsets = text.buffers()[1]
    ends = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    if np.count_nonzero(ends[1:] == ends[:-1]) == text.null_count == 0:
        return text
    return pc.if_else(pc.equal(text, ""), None, text)


def without_missing(text: pa.Array, missing: Sequence[str] | None = None) -> pa.Array:
    """Null in place of each spelling of a missing value."""
    words = pa.array([word.lower() for word in (MISSING if missing is None else missing)], pa.string())
    return pc.if_else(pc.is_in(pc.utf8_lower(text), words), None, text)


def as_numbers(
    column: Any, decimal: str | None = None, missing: Sequence[str] | None = None, unit: str | None = None
) -> tuple[Floats, Flags]:
    """The values, with NaN for the missing and the unreadable; and which are unreadable.

    Without `decimal`, a value such as 1,234 is unreadable.
    """
    values = as_array(column)
    bad = np.zeros(len(values), bool)
    if is_number_type(values.type) or pa.types.is_boolean(values.type):
        # The direct cast of a decimal can be one bit off the number that its digits spell.
        numbers = floats(values.cast(pa.string()) if pa.types.is_decimal(values.type) else values)
    elif (plain := _plain_numbers(values, decimal)) is not None:
        numbers = plain
    else:
        numbers, bad = _spelled_numbers(without_missing(as_text(values), missing), decimal, unit)
    codes = [float(word) for word in missing or () if re.match(_PLAIN, word)]
    return (np.where(np.isin(numbers, codes), np.nan, numbers) if codes else numbers), bad


def is_number_type(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def floats(values: pa.Array) -> Floats:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def flags(values: pa.Array) -> Flags:
    """Null counts as false."""
    return np.asarray(values.fill_null(False).to_numpy(zero_copy_only=False))


def has_leading_zeros(text: pa.Array) -> bool:
    """Whether some value is a code such as 007, which reading as a number would change."""
    return bool(flags(pc.match_substring_regex(text, r"^0\d+$")).any())


def find_decimal(text: pa.Array) -> str | None:
    """The decimal mark that most values prove, if any does."""
    point, comma = (
        int(flags(pc.match_substring_regex(text, _PROOF.format(*marks))).sum())
        for marks in ((r"\.", ","), (",", r"\."))
    )
    return None if point == comma else "point" if point > comma else "comma"


def find_unit(text: pa.Array) -> str | None:
    """The currency or unit that most values carry, as in `$5`, `12 kg` or `7%`."""
    values = text.drop_null()[:200].to_pylist()
    units = Counter(match[1] or match[2] for value in values if (match := _UNIT.fullmatch(value)))
    del units[None]
    return next((unit for unit, count in units.most_common(1) if 2 * count > len(values)), None)


def with_numbers(table: pa.Table) -> pa.Table:
    """Text columns that hold only numbers become int64 or float64. Codes such as 007 stay text."""
    decimal = origin(table).decimal
    for index, field in enumerate(table.schema):
        if not pa.types.is_string(field.type) or has_leading_zeros(text := as_text(table[index])):
            continue
        numbers, bad = as_numbers(text, decimal)
        if bad.any() or np.isnan(numbers).all():
            continue
        whole = flags(pc.match_substring_regex(text, r"^-?\d{1,18}$")).all()
        table = table.set_column(index, field.name, text.cast(pa.int64()) if whole else pa.array(numbers))
    return table


def _plain_numbers(text: pa.Array, decimal: str | None) -> Floats | None:
    if decimal == "comma" or not pa.types.is_string(text.type):
        return None
    try:
        # A cast that fails builds an error for every bad value, so a few values go first.
        floats(text[:64])
        return floats(text)
    except pa.ArrowInvalid:
        return None


def _spelled_numbers(text: pa.Array, decimal: str | None, unit: str | None) -> tuple[Floats, Flags]:
    # A column that proves its points to be decimal outranks the commas elsewhere in its file.
    if decimal == "comma" and flags(pc.match_substring(text, ".")).any() and find_decimal(text) == "point":
        decimal = "point"
    if (numbers := _plain_numbers(text, decimal)) is not None:
        return numbers, np.zeros(len(text), bool)
    text = _respell_numbers(text, decimal, unit)
    readable = pc.match_substring_regex(text, _PLAIN)
    return floats(pc.if_else(readable, text, None)), flags(pc.invert(readable))


def _respell_numbers(text: pa.Array, decimal: str | None, unit: str | None) -> pa.Array:
    """Turn what spreadsheets and accountants write into plain numbers. Anything else is left unreadable."""

    def rewrite(values: pa.Array, when: str, *changes: tuple[str, str]) -> pa.Array:
        chosen = pc.match_substring_regex(values, when)
        if not flags(chosen).any():
            return values
        changed = values
        for old, new in changes:
            changed = pc.replace_substring(changed, old, new)
        return pc.if_else(chosen, changed, values)

    percent = pc.ends_with(text, "%")
    if unit:
        text = pc.utf8_trim_whitespace(pc.replace_substring(text, unit, "", max_replacements=1))
    if not flags(pc.string_is_ascii(text.drop_null())).all():
        text = rewrite(pc.utf8_normalize(text, "NFKC"), "[−–’]", ("−", "-"), ("–", "-"), ("’", "'"))
    if flags(pc.match_substring_regex(text, r"[-)]$")).any():
        text = pc.replace_substring_regex(text, r"^(?:\(\s*([\d.,' ]+?)\s*\)|([\d.,' ]+)-)$", r"-\1\2")
    text = rewrite(text, r"^[+-]?\d{1,3}([ ']\d{3})+([.,]\d+)?$", (" ", ""), ("'", ""))
    grouped = r"^[+-]?[1-9]\d{{0,2}}({0}\d{{2,3}})*{0}\d{{3}}({1}\d*)?$"
    if decimal == "comma":
        text = rewrite(text, grouped.format(r"\.", ","), (".", ""))
        text = pc.replace_substring(text, ",", ".")
    elif decimal == "point":
        text = rewrite(text, grouped.format(",", r"\."), (",", ""))
    elif found := find_decimal(text):
        text = _respell_numbers(text, found, None)
    # A spreadsheet stores 7% as 0.07, and so must its CSV.
    return pc.if_else(percent, pc.binary_join_element_wise(text, "e-2", ""), text) if unit == "%" else text
