"""The toy job has 18 steps, in three epochs of six."""

import json
import math
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import wellcar
from support import jobs, unstable
from support.callbacks import StopAt
from support.jobs import assert_same_weights, read_json
from support.toy import points, series, toy_job
from support.unstable import Unstable
from wellcar.base.errors import Diverged
from wellcar.journal.reader import history
from wellcar.staging.request import read_request
from wellcar.staging.resolve import resolve

TASK = f"{unstable.__file__}:Unstable"
REWIND = {"wellcar_on_divergence": "rewind"}


def events(folder, kind):
    return [item for item in history(folder / "journal.jsonl") if item["kind"] == kind]


def salvaged(session, match, **settings):
    exported = []
    with pytest.raises(Diverged, match=match):
        session(Unstable, **settings).run(exported.append)
    assert not any(result.complete for result in exported)
    return exported


def test_the_best_weights_so_far_are_saved_or_else_the_last_sound_checkpoints(session, train):
    (best,) = salvaged(session, "NaN at step 11", bad_losses=[11])
    first = train(Unstable, epochs=1)
    assert_same_weights(best.weights, first.weights)
    assert best.metrics["val_loss"] == first.metrics["val_loss"]
    (sound,) = salvaged(session, "NaN at step 5", bad_losses=[5], folder="run", checkpoint_every="1")
    assert_same_weights(sound.weights, train(Unstable, max_steps=3).weights)
    assert not salvaged(session, "NaN at step 5", bad_losses=[5])


def test_weights_that_the_last_step_spoils_are_not_taken_for_the_best(session, train):
    class Unscored(Unstable):
        def datasets(self):
            return {"train": self.dataset(self.channels["train"])}

    exported = []
    with pytest.raises(Diverged, match="NaN or infinite at step 12"):
        session(Unscored, monitor="loss", bad_gradient=12).run(exported.append)
    assert_same_weights(exported[0].weights, train(Unscored, epochs=1).weights)


def test_a_rewind_gives_the_weights_of_a_plain_loop_that_leaves_those_batches_out(capsys):
    def parts():
        torch.manual_seed(0)
        features = torch.randn(48, 3)
        features[29] = math.nan
        network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        loader = DataLoader(TensorDataset(features, torch.randn(48, 1)), 4)
        return loader, network, torch.optim.Adam(network.parameters()), torch.nn.MSELoss()

    loader, expected, optimizer, loss = parts()
    for _ in range(2):
        for index, (features, target) in enumerate(loader):
            if index not in (6, 7):
                optimizer.zero_grad()
                loss(expected(features), target).backward()
                optimizer.step()
    loader, network, *rest = parts()
    wellcar.Trainer(trackers="none", on_divergence="rewind").run(loader, network, *rest, 2)
    assert_same_weights(network.state_dict(), expected.state_dict())
    assert "training skipped steps 7 to 8, steps 19 to 20." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "skipped"),
    [
        ({"bad_losses": [1]}, [[1, 1]]),
        ({"bad_losses": [4, 15]}, [[3, 4], [14, 15]]),
        ({"bad_gradient": 8}, [[8, 9]]),
        ({"bad_gradient": 12}, [[12, 13]]),
        ({"bad_gradient": 18}, [[18, 18]]),
        ({"harmful": 9, "shows_at": 13}, [[6, 14]]),
    ],
    ids=str,
)
def test_a_rewind_does_not_depend_on_when_checkpoints_were_taken(train, tmp_path, monkeypatch, fault, skipped):
    expected = train(Unstable, **fault, **REWIND)
    monkeypatch.setattr("wellcar.engine.meter._FLUSH_SECONDS", -1)
    for every in ("1", "4", "5m"):
        result = train(Unstable, folder=every, checkpoint_every=every, **fault, **REWIND)
        assert result.complete
        assert_same_weights(result.weights, expected.weights)
        assert result.metrics["loss"] == expected.metrics["loss"]
        assert events(tmp_path / every, "rewind")[-1]["skipped"] == skipped
        assert set(Counter(point[:2] for point in points(tmp_path / every)).values()) == {1}


def test_skips_survive_a_stop_that_comes_before_them(train, tmp_path):
    class Stops(Unstable):
        def callbacks(self):
            return [*super().callbacks(), StopOnReturn(7)]

    class StopOnReturn(StopAt):
        def on_step(self, run):
            if events(tmp_path / "run", "rewind"):
                super().on_step(run)

    settings = {"bad_losses": [10], "checkpoint_every": "5"}
    assert not train(Stops, folder="run", **settings, **REWIND).complete
    assert_same_weights(
        train(Unstable, folder="run", **settings).weights, train(Unstable, **settings, **REWIND).weights
    )
    assert events(tmp_path / "run", "begin")[-1]["skipped"] == [[9, 10]]


def test_rewinds_are_bounded_in_number_and_in_what_they_skip(session, tmp_path):
    salvaged(session, "would skip more than 9 steps", bad_losses=range(8, 19), **REWIND)
    many = {"bad_losses": range(8, 100, 8), "max_steps": 300, "checkpoint_every": "8", "folder": "run"}
    assert salvaged(session, "at step 88. The job has rewound 10 times", **many, **REWIND)
    assert len(events(tmp_path / "run", "rewind")) == 10


def advised_flags(failure):
    return [shlex.split(flags) for flags in re.findall("`(.+?)`", Path(failure).read_text().splitlines()[0])]


def test_both_commands_in_the_message_go_on_from_the_checkpoint(tmp_path, monkeypatch):
    job = {**toy_job(tmp_path), "task": TASK, "too_fast_at": 11, "checkpoint_every": 4, "checkpoint_dir": "kept"}
    words = jobs.command(**job)[2:]
    jobs.wellcar(*words, cwd=tmp_path, expect=1)
    first = (tmp_path / "outputs" / "latest").resolve()
    assert not read_json(first / "model" / "model.json")["complete"]
    lower, rewind = advised_flags(first / "failure")

    assert "Resumed from the checkpoint at step 8" in jobs.wellcar(*words, *lower, cwd=tmp_path).stderr
    second = (tmp_path / "outputs" / "latest").resolve()
    assert read_json(second / "model" / "model.json")["complete"]
    assert series(second, "lr") == dict.fromkeys(range(9, 19), 0.002)
    assert series(second, "batch_loss")[9] == series(first, "batch_loss")[9]

    def fingerprint(*flags):
        return resolve(read_request([*words, *flags], {}), tmp_path).identity.fingerprint

    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.json").write_text(json.dumps({"settings": {"lr": 0.002, "resume_from": lower[3]}}))
    assert fingerprint(*lower) == fingerprint(*lower[:3], "kept") == fingerprint("--config", "job.json")
    assert fingerprint(*lower) != fingerprint(*lower[:2])
    with pytest.raises(wellcar.UserError, match=r"since width is 8 \(was not given\)"):
        fingerprint(*lower, "--width", "8")
    with pytest.raises(wellcar.UserError, match="holds no job"):
        fingerprint(*lower, "--checkpoint_dir", "elsewhere")

    assert "Resumed from the checkpoint at step 8" in jobs.wellcar(*words, *rewind, cwd=tmp_path).stderr
    assert read_json(first / "model" / "model.json")["complete"]
    assert "Training skipped steps 10 to 11." in (first / "report.html").read_text()


def test_the_advised_command_finds_the_checkpoints_after_latest_has_moved(tmp_path):
    words = jobs.command(**toy_job(tmp_path) | {"task": TASK, "too_fast_at": 11, "checkpoint_every": 4})[2:]
    jobs.wellcar(*words, cwd=tmp_path, expect=1)
    lower, _ = advised_flags(tmp_path / "outputs" / "latest" / "failure")
    log = jobs.wellcar(*words, *lower, cwd=tmp_path).stderr
    assert "Resumed from the checkpoint at step 8" in log
    assert "outputs/latest/checkpoints" not in log


# One rank is held up, so that it reads its losses before the other does.
LATE = {"TRAP": "load:14:busy", "TRAP_SECONDS": "0.6", "TRAP_RANK": "1"}


def test_a_complete_model_is_not_replaced_by_that_of_a_job_that_diverges(tmp_path):
    job = toy_job(tmp_path) | {"output_dir": "out"}
    (tmp_path / "out" / "model").mkdir(parents=True)
    (tmp_path / "out" / "model" / "model.json").write_text('{"complete": true}')
    jobs.wellcar(cwd=tmp_path, expect=1, nan_at=8, **job)
    assert read_json(tmp_path / "out" / "model" / "model.json") == {"complete": True}
    assert read_json(tmp_path / "out" / "model-so-far" / "model.json")["complete"] is False


def test_a_rewind_goes_back_to_the_start_if_the_store_cannot_be_read(session, train, monkeypatch):
    def unreadable(*_, **__):
        raise OSError(5, "Input/output error")

    job = session(Unstable, bad_losses=[9], folder="run", checkpoint_every="2", **REWIND)
    monkeypatch.setattr(job.io.checkpoints, "newest", unreadable)
    assert_same_weights(job.run(lambda _: None).weights, train(Unstable, bad_losses=[9], **REWIND).weights)


def test_copied_ranks_rewind_together(tmp_path, train):
    settings = {"bad_losses": [3, 14], "dropout": 0, "optimizer": "sgd", **REWIND}
    jobs.wellcar(
        cwd=tmp_path, output_dir="out", env=LATE, processes=2, **toy_job(tmp_path) | {"task": TASK}, **settings
    )
    torch.testing.assert_close(jobs.weights(tmp_path / "out" / "model"), train(Unstable, **settings).weights)


def test_sharded_ranks_fail_with_a_model_and_rewind_together(tmp_path):
    job = {**toy_job(tmp_path), "task": TASK, "processes": 2, "strategy": "fsdp", "bad_losses": "3,14", "cwd": tmp_path}
    jobs.wellcar(output_dir="whole", on_divergence="rewind", env=LATE, **job)
    assert events(tmp_path / "whole", "rewind")[-1]["skipped"] == [[2, 3], [13, 14]]
    jobs.wellcar(output_dir="out", checkpoint_every=1, env=LATE, expect=1, **job)
    assert (tmp_path / "out" / "failure").read_text().startswith("The loss became NaN at step 3. To go on from step 1 ")
    assert not read_json(tmp_path / "out" / "model" / "model.json")["complete"]
    jobs.wellcar(output_dir="out", checkpoint_every=1, on_divergence="rewind", **job)
    assert_same_weights(tmp_path / "out" / "model", tmp_path / "whole" / "model")
