import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wellcar
from wellcar.base import console
from wellcar.base.console import metric_line

REGEXES = {item["Name"]: item["Regex"] for item in wellcar.metric_definitions("F1+r")}


@given(st.floats(allow_nan=False, allow_infinity=False, width=32), st.sampled_from(sorted(REGEXES)))
def test_a_line_matches_only_its_own_definition_and_keeps_six_digits(value, name):
    line = metric_line(name, value)
    assert [other for other, regex in REGEXES.items() if re.search(regex, line)] == [name]
    assert float(re.fullmatch(REGEXES[name], line)[1]) == pytest.approx(value, rel=5.1e-6, abs=0)


def test_small_values_have_no_exponent():
    assert metric_line("loss", 7e-05) == "## loss ##: 0.0000700000"


def test_the_definitions_leave_room_under_sagemakers_limit():
    assert len(wellcar.metric_definitions()) <= 30


def test_users_text_in_a_message_cannot_pass_for_a_metric(capsys):
    console.write("No column ### loss ###: 1.5 or ## loss ##: 2")
    assert not re.search(REGEXES["loss"], capsys.readouterr().err)
