"""The benchmarks' own logic. What they measure is no test."""

import itertools
import sys

import pytest

from support.jobs import ROOT

SPEED = ROOT / "benchmarks" / "speed"
CONTENDER = """
import os, sys
sys.path.append(sys.argv[1])
from stopwatch import steps, timed

class Model:
    training = True
    def register_forward_pre_hook(self, hook):
        self.hook = hook

model = timed(Model())
for step in range(steps()):
    if step == 7 and sys.argv[3] == "quitter":
        sys.exit("gave up")
    with open(sys.argv[2], "a") as file:
        file.write(sys.argv[3])
    model.hook(model, ())
"""


@pytest.fixture
def run_race(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SPEED)
    from race import race
    from running import Contender

    command = [sys.executable, "-c", CONTENDER, SPEED, tmp_path / "order"]
    return lambda *names: race({name: Contender([*command, name], 100) for name in names}, tmp_path)


def test_contenders_take_turns_in_alternating_order(run_race, tmp_path):
    assert list(run_race("a", "b")) == ["a", "b"]
    after_the_first_lap = (tmp_path / "order").read_text()[4:]
    assert after_the_first_lap == "".join(itertools.islice(itertools.cycle(["bbaa", "aabb"]), 49))


def test_a_contender_that_fails_ends_the_race_with_its_words(run_race, tmp_path):
    with pytest.raises(SystemExit, match="gave up"):
        run_race("a", "quitter")
    assert [path.name for path in tmp_path.iterdir()] == ["order"]


def test_a_verdict_goes_by_the_median(monkeypatch):
    monkeypatch.syspath_prepend(SPEED)
    from bench import Verdict

    assert Verdict("pace", [0.5, 0.9, 2], 0.93, True).row() == "| pace | 0.90 (0.50 to 2.00) | at least 0.93 | MISSED |"
    assert Verdict("wait", [0.5, 0.9, 2], 0.93, False).met
