from datetime import UTC, date, datetime
from decimal import Decimal
from math import nan

import numpy as np
import pyarrow as pa
import pytest

from wellcar.data.tables.cells import as_numbers, as_text, find_decimal, find_unit, with_numbers
from wellcar.data.tables.dates import as_seconds


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "-2e3", " +4 ", ".5"], [1.5, -2000, 4, 0.5]),
        (["NA", "n/a", "?", "", None, "NULL", "#DIV/0!", "-", "1"], [nan] * 8 + [1]),
        (["1,234.5", "1,234", "12,34,567"], [1234.5, 1234, 1234567]),
        (["1.234,5", "1.234", "0,125"], [1234.5, 1234, 0.125]),
        (["1\u00a0234,5", "12,5"], [1234.5, 12.5]),
        (["1'234.50"], [1234.5]),
        (["(12.5)", "12.5-", "−3", "１２"], [-12.5, -12.5, -3, 12]),
        (["$1,200.50", "-$3", "$4"], [1200.5, -3, 4]),
        (["12 kg", "3.5kg", "7"], [12, 3.5, 7]),
        (["7%", "12.5 %"], [0.07, 0.125]),
        ([Decimal("0.30"), None], [0.3, nan]),
        ([1, "2", 2.5], [1, 2, 2.5]),
    ],
)
def test_numbers_are_read_as_people_write_them(cells, values):
    text = as_text(cells)
    numbers, bad = as_numbers(cells, find_decimal(text), unit=find_unit(text))
    np.testing.assert_array_equal(numbers, values)
    assert not bad.any()


@pytest.mark.parametrize(("cell", "decimal"), [("1,234", None), ("12,5", "point"), ("3 lb", None), ("1.2.3", "comma")])
def test_what_is_ambiguous_or_no_number_is_marked(cell, decimal):
    assert as_numbers(["5", cell], decimal, unit="kg")[1].tolist() == [False, True]


def test_commas_elsewhere_in_a_file_do_not_multiply_a_column_of_points():
    assert as_numbers(["1.234", "2.5"], "comma")[0].tolist() == [1.234, 2.5]


def test_given_spellings_of_missing_replace_the_usual_ones():
    numbers, bad = as_numbers(["-999.0", "void", "NA", "1"], missing=["-999", "Void"])
    np.testing.assert_array_equal(numbers, [nan, nan, nan, 1])
    assert bad.tolist() == [False, False, True, False]


def test_typed_values_are_spelled_as_in_a_csv():
    assert as_text(pa.array([3.0, 0.5, nan, None, 1e15])).to_pylist() == ["3", "0.5", None, None, "1000000000000000"]
    assert as_text(pa.array([" a ", "", "b"]).dictionary_encode()).to_pylist() == ["a", None, "b"]
    assert as_text([True, 1, [2]]).to_pylist() == ["true", "1", "[2]"]


def test_codes_stay_text_when_other_columns_become_numbers():
    table = with_numbers(pa.table({"n": ["1", "2"], "x": ["1.5", "NA"], "code": ["007", "1"], "word": ["a", "1"]}))
    assert table.schema.types == [pa.int64(), pa.float64(), pa.string(), pa.string()]


MIDNIGHT = datetime(2024, 1, 31, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("cell", "hours"),
    [
        *((cell, 0) for cell in ("2024-01-31", "2024/1/31", "31/01/2024", "1/31/24", "31.01.2024", "31-Jan-24")),
        *((cell, 0) for cell in ("January 31, 2024", date(2024, 1, 31), datetime(2024, 1, 31))),
        *((cell, 13.5) for cell in ("2024-01-31 13:30", "2024-01-31T13:30:00.000Z", "1/31/2024 1:30 PM")),
        *((cell, 13.5) for cell in ("2024-01-31T14:30:00+01:00", "Wed, 31 Jan 2024 08:00:00 -0530")),
    ],
)
def test_dates_are_read_in_each_usual_form(cell, hours):
    seconds, bad = as_seconds([cell, None])
    np.testing.assert_array_equal(seconds, [MIDNIGHT + 3600 * hours, nan])
    assert not bad.any()


def test_the_order_of_day_and_month_is_never_guessed():
    assert as_seconds(["01/02/2024"])[1].all()
    assert as_seconds(["01/02/2024"], day_first=True)[0][0] == MIDNIGHT + 86400
    assert as_seconds(["01/02/2024", "31/01/2024"])[0][0] == MIDNIGHT + 86400
    assert as_seconds(["01/31/2024", "31/01/2024", "2024-02-30"])[1].all()
