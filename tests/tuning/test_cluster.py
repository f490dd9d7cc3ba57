"""Sweeps, and people's own Ray code, on a cluster that was started separately."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support.bowl import CRASHES
from support.jobs import read_json, start, wait_until, wellcar
from support.sweeps import diary, ray_cluster, write_sweep
from support.toy import statuses
from wellcar.tuning.trials import read_trials

pytestmark = pytest.mark.timeout(1200)

OWN_CODE = """
import json, sys
import ray
from ray import tune

def trial(config):
    import torch, wellcar

    class Fail(wellcar.Callback):
        def on_step(self, run):
            if config["fails"] and run.epoch == 3 and not resumed:
                raise RuntimeError("the machine went away")

    resumed = tune.get_checkpoint() is not None
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
    rows = torch.utils.data.TensorDataset(torch.rand(8, 2), torch.rand(8, 1))
    loader = torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True)
    callbacks = [wellcar.RayTuneCheckpoint("state.pt", every=2), wellcar.RayTuneReport(config["metrics"]), Fail()]
    optimizer = torch.optim.Adam(network.parameters())
    wellcar.Trainer(callbacks=callbacks).run(loader, network, optimizer, torch.nn.MSELoss(), 5, validation=loader)

class Collect(tune.Callback):
    seen = {}
    def on_trial_result(self, iteration, trials, trial, result):
        names = ("score", "loss", "val_loss", "total_loss")
        self.seen.setdefault(trials.index(trial), []).append({name: result[name] for name in names if name in result})

ray.init(sys.argv[1])
cases = [(None, False), ("loss", False), (["loss", "val_loss"], False), ({"score": "val_loss"}, True)]
results = tune.Tuner(
    lambda config: trial(dict(zip(("metrics", "fails"), cases[config["case"]]))),
    param_space={"case": tune.grid_search([0, 1, 2, 3])},
    tune_config=tune.TuneConfig(reuse_actors=True),
    run_config=tune.RunConfig(
        storage_path=sys.argv[2], callbacks=[Collect()], failure_config=tune.FailureConfig(max_failures=1), verbose=0
    ),
).fit()
assert not results.errors, results.errors
json.dump([Collect.seen[index] for index in range(4)], open("seen.json", "w"))
"""


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as running:
        yield running


def test_a_sweep_runs_by_address_saves_on_sigterm_and_outlives_a_crash(cluster, tmp_path):
    address, env = cluster
    job = write_sweep(tmp_path, {"space": {"offset": [1, 2, CRASHES]}, "stop_early": False, "trials": 5})
    output, gate = tmp_path / "out", tmp_path / "data" / "gate"
    gate.write_text("1")
    driver = start("tune", job, address=address, cwd=tmp_path, env=env, log=tmp_path / "log")
    try:
        wait_until(lambda: "waiting" in diary(tmp_path) or driver.poll() is not None, 600)
        driver.send_signal(signal.SIGTERM)
        wait_until(lambda: list(output.glob(".wellcar-*/stop")) or driver.poll() is not None)
        gate.unlink()
        assert driver.wait() == 143, (tmp_path / "log").read_text()
    finally:
        driver.kill()
    assert len(read_trials(output / "journal.jsonl")) == 1

    result = wellcar("tune", job, address=address, cwd=tmp_path, env=env)

    trials = {trial.params["offset"]: trial for trial in read_trials(output / "journal.jsonl").values()}
    assert {offset: trial.state for offset, trial in trials.items()} == {1: "finished", 2: "finished", 98: "failed"}
    assert statuses(output / trials[CRASHES].folder) == ["failed"]
    assert diary(tmp_path).count("step 1") == diary(tmp_path).count("step 2") == 9
    assert "only 3 different trials" in result.stderr
    assert statuses(output) == ["killed", "finished"]
    assert read_json(output / "best.json")["params"] == {"offset": 1}
    assert not list(output.glob(".wellcar-*"))


def test_the_callbacks_report_once_an_epoch_and_a_restarted_trial_resumes_exactly(cluster, tmp_path):
    address, env = cluster
    command = [sys.executable, "-c", OWN_CODE, address, str(tmp_path / "tune")]
    result = subprocess.run(command, cwd=tmp_path, env={**os.environ, **env}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    everything, one, listed, renamed = json.loads((tmp_path / "seen.json").read_text())
    assert [set(row) for row in everything] == [{"loss", "val_loss", "total_loss"}] * 5
    assert one == [{"loss": row["loss"]} for row in everything]
    assert listed == [{"loss": row["loss"], "val_loss": row["val_loss"]} for row in everything]
    # It failed in its fourth epoch, and went on from the checkpoint of the second.
    assert renamed == [{"score": everything[epoch]["val_loss"]} for epoch in (0, 1, 2, 2, 3, 4)]
    assert len(list(tmp_path.glob("tune/*/*/checkpoint_*/state.pt"))) == 4 * 2
