"""One real sweep, on embedded Ray and a real MLflow server, killed in its fourth trial and started again."""

import contextlib
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from support.bowl import DIVERGES
from support.jobs import assert_same_weights, metric_lines, read_json, start, wait_until, wellcar
from support.mlflow_server import MlflowServer, points, runs
from support.sweeps import diary, end, write_sweep
from wellcar.tuning.trials import read_trials

pytestmark = pytest.mark.timeout(1200)
OFFSETS = [1, 2, 3, 4, 5, 6, 7, DIVERGES]


def ask(processes, question):
    """A process may end at any moment, and then has no answer."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield question(process)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        tracking = {"trackers": "mlflow", "mlflow_uri": server.uri, "tracking_timeout": 600, "register_model": "bowl"}
        job = write_sweep(folder, {"space": {"offset": OFFSETS}, "parallel": 1}, checkpoint_every=1, **tracking)
        (folder / "data" / "gate").write_text("4")
        driver, left = start("tune", job, cwd=folder, log=folder / "log", env={"TMPDIR": str(folder)}), []
        try:
            wait_until(lambda: "waiting" in diary(folder) or driver.poll() is not None, 600)
            assert driver.poll() is None, (folder / "log").read_text()
            left = psutil.Process(driver.pid).children(recursive=True)
            links = ask([psutil.Process(driver.pid), *left], psutil.Process.net_connections)
            listening = {link.laddr.ip for some in links for link in some if link.status == "LISTEN"}
            driver.kill()
            driver.wait()
            wait_until(lambda: set(ask(left, psutil.Process.status)) <= {psutil.STATUS_ZOMBIE})
        finally:
            driver.kill()
            end(left)
        for leftover in re.findall(r"/tmp/ray-\w+", (folder / "log").read_text()):
            shutil.rmtree(leftover, ignore_errors=True)
        (folder / "data" / "gate").unlink()
        before = diary(folder)
        result = wellcar("tune", job, cwd=folder)
        (parent,) = [run for run in runs(server.client, "wellcar") if "mlflow.parentRunId" not in run.data.tags]
        yield SimpleNamespace(
            output=folder / "out",
            before=before,
            after=diary(folder)[len(before) :],
            result=result,
            listening=listening,
            client=server.client,
            parent=parent,
            children=[run for run in runs(server.client, "wellcar") if run.info.run_id != parent.info.run_id],
            trials=read_trials(folder / "out" / "journal.jsonl"),
        )


def test_one_parent_has_a_child_for_each_trial_with_its_true_status(sweep):
    assert sweep.parent.info.status == "FINISHED"
    assert sorted(float(run.data.params["offset"]) for run in sweep.children) == OFFSETS
    for run in sweep.children:
        assert run.data.tags["mlflow.parentRunId"] == sweep.parent.info.run_id
        steps = [step for step, _ in points(sweep.client, run.info.run_id, "val_loss")]
        if float(run.data.params["offset"]) == DIVERGES:
            assert (run.info.status, steps) == ("FAILED", [])
            assert "NaN" in run.data.tags["wellcar.message"]
        else:
            assert (run.info.status, steps) in (("FINISHED", [3, 6, 9]), ("KILLED", [3]))


def test_a_trial_is_stopped_early_if_it_is_not_in_the_best_third_so_far(sweep):
    seen = []
    for trial in (trial for trial in sweep.trials.values() if trial.state != "diverged"):
        offset = trial.params["offset"]
        if not seen or offset < min(seen):
            assert trial.state == "finished"
        elif offset > sorted(seen)[len(seen) // 2]:
            assert trial.state == "stopped early"
        seen.append(offset)
    assert Counter(trial.state for trial in sweep.trials.values())["stopped early"] >= 2


def test_after_a_kill_only_the_trial_that_was_running_starts_again_from_its_checkpoint(sweep):
    starts = Counter(line for line in sweep.before + sweep.after if line.startswith("start"))
    killed = sweep.trials[4]
    assert starts == Counter(f"start {offset}" for offset in [*OFFSETS, killed.params["offset"]])
    assert "Resumed from the checkpoint at step" in (sweep.output / killed.folder / "log.txt").read_text()


def test_each_start_of_the_sweep_prepares_the_data_once(sweep):
    assert sweep.before.count("prepare") == sweep.after.count("prepare") == 1


def test_the_parent_holds_the_best_params_metrics_and_model(sweep):
    best, parent = read_json(sweep.output / "best.json"), sweep.parent
    assert best["params"] == {"offset": 1}
    assert 1 < best["value"] < 1.5
    assert parent.data.params["best.offset"] == "1"
    assert parent.data.metrics["val_loss"] == read_json(sweep.output / "metrics.json")["val_loss"] == best["value"]
    assert metric_lines(sweep.result.stdout)["val_loss"] == [pytest.approx(best["value"], 1e-5)]
    assert_same_weights(sweep.output / "model", sweep.output / best["folder"] / "model")
    assert "model/model.pth" in [item.path for item in sweep.client.list_artifacts(parent.info.run_id, "model")]
    assert [version.run_id for version in sweep.client.search_model_versions()] == [parent.info.run_id]


def test_the_report_links_to_each_trials_own(sweep):
    page = (sweep.output / "report.html").read_text()
    for trial in sweep.trials.values():
        assert f'href="./{trial.folder}/report.html"' in page
        assert (sweep.output / trial.folder / "report.html").exists()


def test_embedded_ray_listens_on_loopback_alone(sweep):
    assert sweep.listening
    assert sweep.listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
