"""The toy job has 18 steps, in three epochs of six. An evaluation scores three batches."""

import os
import signal
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import wellcar
from support import jobs
from support.callbacks import StopAt, with_callback
from support.jobs import assert_same_weights, metric_lines, read_json
from support.tagger import SEEN, Tagger
from support.toy import points, series, toy_job
from wellcar.commands import runs
from wellcar.staging.request import read_request
from wellcar.staging.resolve import resolve
from wellcar.worker.assembly import load_task

SCOPES = ("step", "epoch", "evaluation", "final")
WORST = {"monitor": "val_loss", "monitor_mode": "max"}


def stopped_in_scoring(batch):
    class Stops(Tagger):
        def loss(self, model, batch_):
            if not model.training and SEEN["score"] + 1 == batch:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().loss(model, batch_)

    return Stops


def test_it_scores_every_few_steps_and_the_last_and_leaves_training_as_it_was(train, tmp_path, capsys):
    plain = train(folder="plain")
    capsys.readouterr()
    result = train(folder="run", wellcar_eval_every=4, wellcar_eval_on_start=True)
    lines, scores = metric_lines(capsys.readouterr().out), series(tmp_path / "run", "val_loss")
    assert list(scores) == [0, 4, 8, 12, 16, 18]
    assert (len(lines["val_loss"]), len(lines["loss"])) == (6, 3)
    for name in ("batch_loss", "loss"):
        assert series(tmp_path / "run", name) == series(tmp_path / "plain", name)
    by_epoch = series(tmp_path / "plain", "val_loss")
    assert (scores[12], scores[18]) == (by_epoch[12], by_epoch[18])
    assert_same_weights(result.weights, plain.weights)
    assert result.metrics.keys() == plain.metrics.keys()


def test_patience_counts_evaluations_and_ends_the_run_inside_an_epoch(train, tmp_path, capsys):
    settings = {"folder": "run", "wellcar_eval_every": 3, "patience": 2, **WORST}
    result = train(**settings)
    assert "no better val_loss in 2 evaluations" in capsys.readouterr().err
    assert_same_weights(result.weights, train(max_steps=3).weights)
    assert_same_weights(train(epochs=9, **settings).weights, result.weights)
    assert list(series(tmp_path / "run", "loss")) == [6, 9]
    assert max(series(tmp_path / "run", "batch_loss")) == 9


def test_starting_weights_that_training_does_not_beat_are_kept_with_a_warning(session, capsys):
    run = session(wellcar_eval_on_start=True, **WORST)
    start = run.state.weights()
    assert_same_weights(run.run(lambda result: None).weights, start)
    assert "did not improve on the starting weights" in capsys.readouterr().err


def test_a_monitor_of_training_is_judged_by_epoch_and_gets_only_its_own_weights_scores(train):
    first = train(wellcar_eval_every=4, monitor="loss", monitor_mode="max")
    assert_same_weights(first.weights, train(epochs=1).weights)
    assert "val_loss" not in first.metrics
    assert train(wellcar_eval_every=4, monitor="loss").metrics["val_loss"] == train().metrics["val_loss"]


def test_a_callback_gets_the_latest_scores_and_the_step_at_which_it_stops_is_scored(train, tmp_path):
    class Stop(wellcar.Callback):
        def on_epoch(self, run, metrics):
            seen.append(metrics["val_loss"])
            run.stop()

    seen = []
    result = train(with_callback(Stop()), folder="run", wellcar_eval_every=4)
    assert series(tmp_path / "run", "val_loss") == {4: seen[0], 6: result.metrics["val_loss"]}


@pytest.mark.parametrize("best", [{}, {**WORST, "patience": 4}], ids=["to the end", "stopped early"])
def test_it_resumes_exactly_from_any_step_and_from_inside_any_evaluation(train, tmp_path, best):
    settings = {"wellcar_eval_every": 4, "wellcar_eval_on_start": True, **best}
    expected = train(folder="whole", **settings)
    stops = [with_callback(StopAt(step)) for step in (3, 4, 6, 12, 16)]
    stops += [stopped_in_scoring(batch) for batch in (2, 4, 9, 11, 14, *(() if best else (17,)))]
    for index, kind in enumerate(stops):
        assert not train(kind, folder=str(index), **settings).complete
        result = train(folder=str(index), **settings)
        assert_same_weights(result.weights, expected.weights)
        assert result.metrics["val_loss"] == expected.metrics["val_loss"]
        assert points(tmp_path / str(index), SCOPES[:3]) == points(tmp_path / "whole", SCOPES[:3])


@pytest.mark.parametrize("processes", [1, 2])
def test_a_job_resumes_exactly_from_a_stop_in_an_evaluation_and_reports_its_best_step(tmp_path, capsys, processes):
    job = {**toy_job(tmp_path), "processes": processes, "checkpoint_every": 7, "cwd": tmp_path, **WORST}
    whole, out = tmp_path / "whole", tmp_path / "out"
    jobs.wellcar(output_dir=whole, eval_every=4, **job)
    stop = {"TRAP": "score:5:SIGTERM", "TRAP_RANK": str(processes - 1)}
    jobs.wellcar(output_dir=out, eval_every=4, env=stop, expect=143, **job)
    assert list(series(out, "val_loss")) == [4]
    assert "Resumed from the checkpoint at step 8" in jobs.wellcar(output_dir=out, wellcar_eval_every=4, **job).stderr
    assert_same_weights(out / "model", whole / "model")
    assert points(out, SCOPES) == points(whole, SCOPES)
    assert set(Counter(point[:2] for point in points(out, SCOPES)).values()) == {1}
    assert read_json(out / "metrics.json")["val_loss"] == series(out, "val_loss")[4]
    page = (out / "report.html").read_text()
    assert page.count('<circle class="best"') == 1
    assert " at step 4</title>" in page
    assert all(f"val_loss at {step}:" in page for step in (4, 8, 12, 16, 18))
    runs.main([str(out)])
    header, row = capsys.readouterr().out.splitlines()
    assert row[header.index("best step") :].split()[0] == "4"


def test_a_task_that_declares_the_name_keeps_it_and_its_fingerprint(tmp_path):
    (tmp_path / "own.py").write_text(
        "import wellcar\nclass Own(wellcar.Task):\n    class Settings(wellcar.Settings):\n        eval_every: int = 1\n"
    )
    flags = ["--task", f"{tmp_path}/own.py:Own", "--train", str(toy_job(tmp_path)["train"]), "--eval_every", "4"]
    job = resolve(read_request(flags, {}), tmp_path)
    assert job.identity.settings == {"task": "Own", "eval_every": 4}
    settings = load_task(job).settings
    assert (settings.eval_every, settings.wellcar_eval_every) == (4, None)


def fit(validate=True, **settings):
    """Both loaders draw from one generator."""
    torch.manual_seed(0)
    data, generator = TensorDataset(torch.randn(40, 3), torch.randn(40, 1)), torch.Generator().manual_seed(0)
    loader, validation = (DataLoader(data, 8, shuffle=True, generator=generator) for _ in "ab")
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    arguments = loader, network, torch.optim.Adam(network.parameters()), torch.nn.MSELoss(), 3
    trainer = wellcar.Trainer(trackers="none", **settings)
    return trainer.run(*arguments, validation=validation if validate else None), network.state_dict()


def test_the_trainer_scores_without_disturbing_a_users_loader_and_resumes(tmp_path, capsys):
    metrics, weights = fit(eval_every=4)
    assert len(metric_lines(capsys.readouterr().out)["val_loss"]) == 4
    assert_same_weights(weights, fit(validate=False)[1])
    with pytest.raises(SystemExit):
        fit(eval_every=4, checkpoint_dir=tmp_path, callbacks=[StopAt(9)])
    resumed, again = fit(eval_every=4, checkpoint_dir=tmp_path)
    assert_same_weights(again, weights)
    assert resumed["val_loss"] == metrics["val_loss"]
    with pytest.raises(wellcar.UserError, match="eval_every is set, but there is no validation data"):
        fit(validate=False, eval_every=4)
