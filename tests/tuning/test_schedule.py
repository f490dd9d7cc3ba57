"""The driver's decisions, with the test in the place of the actors. No Ray is started."""

import contextlib
import dataclasses
import json
import shutil
import sqlite3
import types

import pytest

from support.jobs import wellcar
from support.sweeps import diary, write_sweep
from support.toy import toy_job
from wellcar.base.errors import UserError
from wellcar.base.heartbeat import Heartbeat
from wellcar.settings.values import merge
from wellcar.staging.request import read_request
from wellcar.staging.resolve import resolve
from wellcar.storage.store import open_store
from wellcar.supervisor.outcome import Outcome
from wellcar.supervisor.record import Record
from wellcar.supervisor.stop import Deadline
from wellcar.tracking.user_log import attach
from wellcar.tuning.results import publish_best, write_comparison
from wellcar.tuning.schedule import Schedule
from wellcar.tuning.sweep import read_plan, sweep_job
from wellcar.tuning.trials import Ledger, Trials
from wellcar.worker.trial import prepared_task, run_trial


class Driver:
    def __init__(self, folder, trials=3, space=None, **settings):
        section = {"space": space or {"offset": {"uniform": [0, 1]}}, "trials": trials}
        file = write_sweep(folder, section, checkpoint_dir="kept", **settings)
        request, self.sweep = read_plan(read_request(["--config", str(file)], {}), {})
        (folder / "scratch").mkdir(exist_ok=True)
        job = self.job = sweep_job(resolve(request, folder / "scratch"), request, self.sweep)
        job.folders.output.mkdir(exist_ok=True)
        store = open_store(job.folders.checkpoints).child(job.identity.fingerprint)
        self.record = Record(job.folders.output, store, job.settings)
        self.record.open(job.name, job.identity, request.platform, job.folders.output)
        self.ledger, self.children = Ledger(self.record.journal, store), Trials(job, request.platform)
        self.schedule = Schedule(job, self.sweep, self.ledger, self.children, Deadline(8))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.schedule.abandon()
        self.record.close(Outcome())
        self.record.deliver()
        self.children.wait(lambda: None)
        self.record.release()

    def run(self, *values, error="", diverged=False, mode="min"):
        trial, job = self.schedule.start_next()
        for epoch, value in enumerate(values, 1):
            point = {"epoch": epoch, "value": value, "metric": "score", "mode": mode, "last": epoch == 3}
            if not self.schedule.goes_on(trial, point):
                self.schedule.ended(trial, point)
                return trial
        if not error:
            job.folders.model.mkdir(exist_ok=True)
            for name in ("model/model.json", f"model/of-trial-{trial.number}", "metrics.json", "model_summary.txt"):
                (job.folders.output / name).touch()
        outcome = dataclasses.asdict(Outcome(int(bool(error)), error))
        self.schedule.ended(trial, {"outcome": outcome, "diverged": diverged})
        return trial


@pytest.mark.parametrize("sign", [1, -1])
def test_asha_remembers_earlier_trials_across_a_restart_and_spares_a_last_epoch(tmp_path, sign):
    mode = "min" if sign == 1 else "max"
    with Driver(tmp_path) as driver:
        driver.run(3 * sign, 2 * sign, 1 * sign, mode=mode)
    with Driver(tmp_path) as driver:
        assert driver.run(4 * sign, 0, 0, mode=mode).state == "stopped early"
        assert driver.run(2 * sign, 2 * sign, 2 * sign, mode=mode).state == "finished"
        assert (driver.ledger.best().number, driver.schedule.start_next()) == (1, None)


def test_a_trial_that_lost_to_one_which_then_diverged_is_run_to_its_end(tmp_path):
    with Driver(tmp_path, trials=2) as driver:
        driver.run(1, error="NaN", diverged=True)
        assert driver.run(2, 2, 2).state == "stopped early"
        again = driver.run(2, 2, 2)
        assert (again.number, again.state, driver.schedule.has_work()) == (2, "finished", False)


def test_on_a_new_machine_only_the_best_trial_is_brought_back(tmp_path):
    with Driver(tmp_path, trials=2) as driver:
        driver.run(2, 2, 2)
        driver.run(1, 1, 1)
    shutil.rmtree(tmp_path / "out")
    with Driver(tmp_path, trials=2) as driver:
        assert (driver.run(1, 1, 1).number, driver.schedule.has_work()) == (2, False)


def test_one_mistake_ends_the_sweep_after_three_trials_which_a_restart_tries_again(tmp_path):
    with Driver(tmp_path, trials=8) as driver:
        driver.run(error="NaN", diverged=True)
        for _ in range(3):
            driver.run(error="no such column")
        assert driver.schedule.start_next() is None
    with Driver(tmp_path, trials=8) as driver:
        assert [driver.run(1, 1, 1).number for _ in range(4)] == [2, 3, 4, 5]


def test_trials_that_fail_again_as_before_do_not_end_a_resumed_sweep(tmp_path):
    with Driver(tmp_path, trials=8) as driver:
        driver.run(1, 1, 1)
        for _ in range(3):
            driver.run(error="out of memory")
    with Driver(tmp_path, trials=8) as driver:
        assert [driver.run(error="out of memory").number for _ in range(3)] == [2, 3, 4]
        assert driver.run(1, 1, 1).number == 5


def test_a_new_best_model_keeps_no_file_of_the_one_before(tmp_path):
    with Driver(tmp_path) as driver:
        for value in (2, 1):
            driver.run(value, value, value)
            publish_best(driver.job, driver.ledger, final=False)
            (driver.job.folders.model / "notes.txt").touch()
    assert {path.name for path in driver.job.folders.model.iterdir()} == {"model.json", "of-trial-2", "notes.txt"}


def test_sync_delivers_a_sweep_with_its_own_trials_under_it(tmp_path):
    with Driver(tmp_path, epochs=4) as earlier:
        earlier.run(1, 1, 1)
    with Driver(tmp_path, trackers="mlflow") as driver:
        driver.run(1, 1, 1)
    (tmp_path / "out" / "mlflow.db").unlink()  # The trial then knows its parent by a stale id.
    wellcar("sync", "out", cwd=tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "out" / "mlflow.db")) as store:
        found = store.execute(
            "SELECT child.name, child.status, parent.name FROM runs child"
            " LEFT JOIN tags ON tags.run_uuid = child.run_uuid AND key = 'mlflow.parentRunId'"
            " LEFT JOIN runs parent ON parent.run_uuid = value"
        ).fetchall()
    name = driver.job.name
    assert sorted(found) == [(name, "FINISHED", None), ("trial-001", "FINISHED", name)]


def test_the_command_line_overrides_the_objective_and_cannot_fix_what_varies(tmp_path):
    file = write_sweep(tmp_path, {"space": {"lr": [0.1, 0.2]}, "metric": "val_accuracy", "mode": "max"})

    def plan(**given):
        flags = [f"--{name}={value}" for name, value in given.items()]
        return read_plan(read_request(["--config", str(file), *flags], {}), given)[1]

    assert plan().objective == {"monitor": "val_accuracy", "monitor_mode": "max"}
    assert plan(monitor="val_loss").objective == {"monitor": "val_loss"}
    assert plan(monitor_mode="min").objective == {"monitor": "val_accuracy", "monitor_mode": "min"}
    with pytest.raises(UserError, match="--lr would have no effect"):
        plan(lr="0.3")


@pytest.mark.parametrize(
    ("change", "resumes"), [({"trials": 5}, True), ({"epochs": 4}, False), ({"fresh": True}, False)]
)
def test_more_trials_go_on_with_a_sweep_but_more_epochs_make_another(tmp_path, change, resumes):
    with Driver(tmp_path) as driver:
        driver.run(1, 1, 1)
    with Driver(tmp_path, **change) as driver:
        assert len(driver.ledger.trials) == resumes


def test_data_is_prepared_again_only_for_a_setting_that_the_preparation_reads(tmp_path):
    with Driver(tmp_path) as driver:
        for rows, offset in [(4, 1), (4, 2), (8, 1), (4, 3), (8, 2)]:
            params = {"rows": rows, "offset": offset}
            job = dataclasses.replace(driver.job, values=merge(driver.job.values, params))
            task, state = prepared_task(job, params)
            assert (state, task.settings.offset) == ({"rows": rows}, offset)
    assert diary(tmp_path) == ["prepare"] * 2


def test_the_report_ranks_the_trials_and_keeps_users_text_as_text(tmp_path):
    space = {"model": ["<script>a</script>", "b"], "lr": {"loguniform": [1e-4, 1]}, "rows": {"randint": [1, 9]}}
    with Driver(tmp_path, space=space) as driver:
        driver.run(error="<img src=x>")
        driver.run(1e30, 2, 2)
        driver.run(1, 1, 1)
    write_comparison(tmp_path / "out", driver.sweep.space)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Best: trial 3" in page
    assert page.index(">3</a>") < page.index(">2</a>") < page.index(">1</a>")
    assert page.count("<svg") == 4
    assert "&lt;img src=x&gt;" in page
    assert "<script" not in page


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"processes": 2}, "Each trial is one process"), ({"address": "ray://head:10001"}, "on a node of the cluster")],
)
def test_what_a_sweep_cannot_do_is_refused_before_ray_starts(tmp_path, flags, cause):
    job = write_sweep(tmp_path, {"space": {"lr": [0.1]}})
    assert cause in wellcar("tune", job, cwd=tmp_path, expect=2, **flags).stderr
    assert cause in (tmp_path / "out" / "failure").read_text()


def test_trials_with_other_seeds_do_not_share_a_preparation(tmp_path):
    with Driver(tmp_path) as driver:
        for params in ({"seed": 1}, {"seed": 2}):
            prepared_task(dataclasses.replace(driver.job, values=merge(driver.job.values, params)), params)
    assert diary(tmp_path) == ["prepare"] * 2


def test_evaluations_inside_one_epoch_are_a_trials_points_and_outlast_a_restart(tmp_path, monkeypatch):
    heard = []

    def verdict(seconds):
        heard.append(json.loads(report.read_bytes()))
        report.unlink()

    report, data = tmp_path / "report.json", toy_job(tmp_path / "toy")
    settings = {"task": data["task"], "validation": str(data["validation"]), "epochs": 1, "eval_every": 2}
    settings["train"] = str(data["train"])
    with Driver(tmp_path, space={"lr": [0.01, 0.02]}, **settings) as driver:
        trial, job = driver.schedule.start_next()
        with monkeypatch.context() as patch:
            for name, value in {"RANK": "0", "WORLD_SIZE": "1"}.items():
                patch.setenv(name, value)
            patch.setattr("wellcar.worker.trial.time", types.SimpleNamespace(sleep=verdict))
            patch.setattr("wellcar.engine.stop.StopRequest.listening", lambda self: contextlib.nullcontext())
            assert run_trial(Heartbeat(), job, trial.params, 0, report).code == 0
            attach(None)
        assert [(point["epoch"], point["last"]) for point in heard] == [(1, False), (2, False), (3, True)]
    with Driver(tmp_path, space={"lr": [0.01, 0.02]}, **settings) as driver:
        trial, _ = driver.schedule.start_next()
        assert (trial.unit, trial.curve) == ("evaluation", [(point["epoch"], point["value"]) for point in heard])
        driver.schedule.goes_on(trial, heard[-1])
        other, _ = driver.schedule.start_next()
        worse = {**heard[0], "value": 9}
        assert not driver.schedule.goes_on(other, worse)
        driver.schedule.ended(other, worse)
        assert other.message.startswith("Stopped early: after evaluation 1 ")
