import subprocess
import sys

import pytest

from wellcar.journal.events import flatten
from wellcar.journal.facts import Facts, LaterFormatError
from wellcar.journal.reader import history, tail
from wellcar.journal.writer import Journal


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal.jsonl")


def test_a_line_torn_at_any_byte_costs_no_other_line(journal):
    journal.append("tags", values={"a": 1})
    line = journal.path.read_bytes()
    for cut in range(len(line) - 1):
        journal.path.write_bytes(line + line[:cut])
        ((_, offset),) = tail(journal.path)
        journal.append("status", status="killed")
        assert [item["kind"] for item, _ in tail(journal.path, offset)] == ["status"]


def test_lines_from_several_processes_do_not_mix(journal):
    program = (
        "import pathlib, sys; from wellcar.journal.writer import Journal\n"
        "for n in range(200): Journal(pathlib.Path(sys.argv[1])).append('tags', values={'a': 'x' * 9000})"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, journal.path]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert sum(1 for _ in tail(journal.path)) == 600


def test_replayed_steps_count_once(journal):
    for steps in ([1, 2, 3, 4], [3], [3, 4, 5, 5]):
        journal.append("start", run="r")
        for step in steps:
            journal.append("metrics", step=step, values={"loss": 1.0})
    assert [item["step"] for item in history(journal.path) if "step" in item] == [1, 2, 3, 4, 5, 5]


def test_facts_are_those_of_the_last_run_and_its_latest_attempt(journal):
    for run, params in (("old", {"gone": 1}), ("new", {"epochs": 1, "a": {"b": 2}}), ("new", {"epochs": 2})):
        journal.append("status", status="killed")
        journal.append("start", run=run)
        journal.append("params", values=params)
    facts = Facts().read(journal.path)
    assert (facts.params, facts.status, len(facts.starts)) == ({"epochs": 2, "a.b": 2}, None, 2)
    assert next(tail(journal.path, facts.origin))[0]["run"] == "new"


def test_a_later_format_is_refused(journal):
    journal.append("start", run="r", format_version=99)
    with pytest.raises(LaterFormatError, match="later wellcar"):
        Facts().read(journal.path)


def test_flattening_loses_no_value():
    assert flatten({"a.b": 1, "a": {"b": 2, "c": {}}}) == {"a.b": 1, "a.b_2": 2, "a.c": {}}


def test_facts_do_not_grow_with_the_number_of_checkpoints(journal, tmp_path):
    journal.artifact(tmp_path / "summary.txt")
    for step in range(100):
        journal.artifact(tmp_path / f"step-{step}", "checkpoint")
    assert list(Facts().read(journal.path).artifacts) == ["summary.txt", *(f"step-{step}" for step in range(80, 100))]
