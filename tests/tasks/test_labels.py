from collections import Counter

import pytest

from wellcar.base.errors import UserError
from wellcar.tasks.labels import NO_LABEL, UNSEEN, check_labels, count_labels, encode_labels, fit_classes


def test_labels_keep_their_spelling_and_sort_as_numbers():
    assert fit_classes(count_labels(["10", "007", "7", "9", "None", "NA", None]))["classes"] == [
        "007",
        "7",
        "9",
        "10",
        "None",
    ]


def test_one_value_spelled_two_ways_is_one_class_and_that_is_said(capsys):
    state = fit_classes(count_labels(["1.0", "1.0", "1", "0.0"]))
    assert (state["classes"], state["class_counts"]) == (["0.0", "1.0"], [1, 3])
    assert "'1.0', '1'" in capsys.readouterr().err
    assert encode_labels([1, 0, None, 2], state["classes"]).tolist() == [1, 0, NO_LABEL, UNSEEN]
    assert encode_labels([True, False], ["FALSE", "TRUE"]).tolist() == [1, 0]


def test_na_can_be_a_label():
    assert fit_classes(count_labels(["NA", "EU", "?"], missing=["?"]))["classes"] == ["EU", "NA"]


@pytest.mark.parametrize(
    ("counts", "wanted", "positive"),
    [({"0": 1, "1": 9}, None, "1"), ({"fraud": 1, "ok": 9}, None, "fraud"), ({"No": 1, "Yes": 9}, "No", "No")],
)
def test_the_positive_class(counts, wanted, positive):
    assert fit_classes(counts, wanted)["positive_class"] == positive


@pytest.mark.parametrize(
    ("counts", "wanted", "message"),
    [({"a": 5, "": 2}, None, "only one class, 'a'"), ({"a": 1, "b": 1}, "c", "The classes are 'a', 'b'")],
)
def test_classes_that_cannot_work_are_refused(counts, wanted, message):
    with pytest.raises(UserError, match=message):
        fit_classes(counts, wanted)


def test_respelled_labels_are_refused_and_a_few_new_ones_are_named(capsys):
    with pytest.raises(UserError, match=r"'<=50K\.'.*Training has '<=50K', '>50K'"):
        check_labels(Counter({"<=50K.": 1, ">50K": 9}), ["<=50K", ">50K"], "test")
    check_labels(Counter({"a": 9, "new": 1, "": 3}), ["a", "b"], "test")
    said = capsys.readouterr().err
    assert "in 1 of 10 rows: 'new'" in said and "left out 3 rows" in said


def test_an_accent_written_two_ways_is_one_class():
    assert fit_classes(count_labels(["caf\u00e9", "cafe\u0301", "tea"]))["class_counts"] == [2, 1]
    assert encode_labels(["cafe\u0301"], ["tea", "caf\u00e9"]).tolist() == [1]


@pytest.mark.parametrize("twin", ["\uff21 b", "A\u00a0b", "A  b", "A b\u200b"])
def test_labels_that_differ_in_what_cannot_be_seen_are_named(twin, capsys):
    fit_classes(Counter(["A b", twin]))
    assert "look alike" in capsys.readouterr().err
    with pytest.raises(UserError, match="Spell them the same way in both"):
        check_labels({"A b": 9, twin: 1}, ["A b", "c"], "test")


def test_a_decimal_column_spells_the_same_classes_as_a_csv():
    assert encode_labels(["1.00", "1.0000000000", "1.000", "1.10"], ["0", "1"]).tolist() == [1, 1, UNSEEN, UNSEEN]
