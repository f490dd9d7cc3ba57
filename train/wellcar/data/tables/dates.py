"""Read dates and times, as seconds since 1970. A time with a zone is moved to UTC; one without is left as it is."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wellcar.data.tables.cells import Flags, Floats, as_array, as_numbers, as_text, flags, floats, without_missing

_MONTHS = re.findall(r"\w+", "january february march april may june july august september october november december")
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?:(?P<y1>\d{4})(?P<s1>[-/.])(?P<m1>\d\d?)(?:(?P=s1)(?P<d1>\d\d?)|(?<=-\d\d)$)"
    r"|(?P<a>\d\d?)(?P<s2>[-/.])(?P<b>\d\d?)(?P=s2)(?P<y2>\d{4}|\d\d)"
    r"|(?P<d3>\d\d?)(?:st|nd|rd|th|\.)?[- ]?(?P<m3>[a-z]{3,9})\.?[-, ]*(?P<y3>\d{4}|\d\d)"
    r"|(?P<m4>[a-z]{3,9})\.? (?P<d4>\d\d?)(?:st|nd|rd|th)?,? (?P<y4>\d{4}))"
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?\s?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?",
    re.ASCII,
)


def as_seconds(
    column: Any, day_first: bool | None = None, missing: Sequence[str] | None = None
) -> tuple[Floats, Flags]:
    """The times, with NaN for the missing and the unreadable; and which are unreadable.

    Without `day_first`, or another date that settles it, 01/02/2024 is unreadable.
    """
    values = as_array(column)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return _seconds(values), np.zeros(len(values), bool)
    text = without_missing(as_text(values), missing)
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            text[:64].cast(kind)
            return _seconds(text.cast(kind)), np.zeros(len(values), bool)
        except pa.ArrowInvalid:
            continue
    coded = text.dictionary_encode()
    order = find_day_first(coded.dictionary) if day_first is None else day_first
    parsed = numbers_as_seconds(coded.dictionary)
    written = np.isnan(parsed)
    parsed[written] = [parse_date(value, order) for value in coded.dictionary.filter(written).to_pylist()]
    seconds = floats(pa.array(parsed).take(coded.indices))
    return seconds, np.isnan(seconds) & flags(text.is_valid())


def numbers_as_seconds(text: pa.Array) -> Floats:
    """Dates that were saved as numbers, and NaN for any other value. Each form has a range of its own."""
    numbers = as_numbers(text, missing=())[0]
    seconds = np.full(len(numbers), np.nan)
    # A spreadsheet's days since 1899, from 1927 on; then Unix time in seconds and, as pandas writes it, milliseconds.
    for low, high, zero, unit in ((1e4, 8e4, 25_569, 86_400), (1e8, 5e9, 0, 1), (1e11, 5e12, 0, 1e-3)):
        within = (numbers >= low) & (numbers < high)
        seconds[within] = np.round((numbers[within] - zero) * unit, 3)
    compact = (numbers >= 1800_01_01) & (numbers <= 9999_12_31) & (numbers == np.floor(numbers))
    days, index = np.unique(numbers[compact].astype(np.int64), return_inverse=True)
    written = (f"{day // 10_000}-{day // 100 % 100}-{day % 100}" for day in days.tolist())
    seconds[compact] = np.array([parse_date(day, None) for day in written], np.float64)[index]
    return seconds


def find_day_first(text: pa.Array) -> bool | None:
    """The order that the dates prove, if they prove just one."""
    late, early, year = r"(1[3-9]|2\d|3[01])", r"(0?[1-9]|1[0-2])", r"(\d{4}|\d\d)\b"
    day, month, dotted = (
        flags(pc.match_substring_regex(text, pattern)).any()
        for pattern in (f"^{late}[-/.]{early}[-/.]{year}", f"^{early}[-/.]{late}[-/.]{year}", r"^\d\d?\.\d\d?\.\d{4}\b")
    )
    # No country that writes dates with dots puts the month first.
    first = bool(day or (dotted and not month))
    return None if first == month else first


def is_date(value: str) -> bool:
    """In either order of day and month."""
    return parse_date(value, True) is not None or parse_date(value, False) is not None


def parse_date(value: str, day_first: bool | None) -> float | None:
    if len(value) > 60 or not (match := _DATE.fullmatch(value.lower().replace("\u202f", " "))):
        return None
    year = match["y1"] or match["y2"] or match["y3"] or match["y4"]
    month, day = match["m1"] or match["m3"] or match["m4"], match["d1"] or match["d3"] or match["d4"] or "1"
    if match["a"]:
        if match["s2"] == "." and len(match["a"] + match["b"] + year) < 6 and len(year) == 2:
            return None  # A version, such as 1.2.13.
        if day_first is None and int(match["a"]) != int(match["b"]):
            return None
        day, month = (match["a"], match["b"]) if day_first else (match["b"], match["a"])
    if month.isalpha():
        month = next((str(number) for number, name in enumerate(_MONTHS, 1) if name.startswith(month)), "0")
    hour = int(match["hour"] or 0)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    try:
        moment = datetime(century + int(year), int(month), int(day), hour, int(match["minute"] or 0), tzinfo=UTC)
    except ValueError:
        return None
    zone = timedelta(hours=int(match["zone_hour"] or 0), minutes=int(match["zone_minute"] or 0)).total_seconds()
    return moment.timestamp() + float(match["second"] or 0) - math.copysign(zone, -1 if match["sign"] == "-" else 1)


def _seconds(values: pa.Array) -> Floats:
    stamps = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False)
    return floats(stamps.cast(pa.int64())) / 1e6
