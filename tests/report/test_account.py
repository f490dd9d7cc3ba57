"""The report's shares of the wall clock."""

import time

import pytest

from support.jobs import wellcar
from support.toy import toy_job
from wellcar.base.heartbeat import Phase
from wellcar.journal.writer import Journal
from wellcar.report.account import account
from wellcar.report.summary import summarise
from wellcar.supervisor import clock


def test_each_second_goes_to_its_share(tmp_path, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(clock, "_age", lambda: 3)
    monkeypatch.setattr(clock.time, "monotonic", lambda: now[0])
    journal, watch = Journal(tmp_path / "journal.jsonl"), clock.Clock()
    journal.append("start", run="a")
    watch.report_to(journal, None)

    def spend(seconds, phase, step, progressed=True):
        now[0] += seconds
        watch.see(phase, step, progressed)

    spend(2, Phase.FIRST_STEP, 0)
    spend(40, Phase.TRAINING, 9)
    spend(4, Phase.LOADING_A_BATCH, 9)
    spend(6, Phase.SCORING, 10)
    spend(1, Phase.SAVING, 10)
    spend(30, Phase.TRAINING, 20, progressed=False)
    watch.fault()
    spend(7, Phase.BUILDING_THE_MODEL, 0)
    spend(8, Phase.TRAINING, 19)
    spend(10, Phase.TRAINING, 20)
    watch.close()
    shares = {"training": 50, "start-up": 5, "data": 4, "evaluation": 6, "saving": 1, "recovery": 37}
    assert account(summarise(tmp_path)) == shares | {"work done twice": 8, "other": 0}


def test_the_shares_add_up_over_a_restart_and_a_stop(tmp_path):
    job = toy_job(tmp_path) | {"output_dir": "out", "stall_timeout": 5, "checkpoint_every": 1000}
    began = time.time()
    wellcar(cwd=tmp_path, expect=143, env={"TRAP": "step:5:hang step:7:SIGTERM"}, **job)
    wellcar(cwd=tmp_path, env={"TRAP": "score:1:nap"}, **job)
    summary = summarise(tmp_path / "out")
    shares = account(summary)
    assert summary.attempts[0].started / 1000 == pytest.approx(began, abs=1)
    assert sum(shares.values()) - shares["other"] == pytest.approx(summary.duration, rel=0.01)
    assert (shares["recovery"] > 5, shares["evaluation"] > 1.9) == (True, True)
    assert [attempt.status for attempt in summary.attempts] == ["failed", "killed", "finished"]
    assert "No progress for 5 s" in (tmp_path / "out" / "report.html").read_text()
