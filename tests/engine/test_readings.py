"""What a job logs beside its loss, and that none of those names is taken from a user."""

import gzip
import json

import pytest
import torch
from torch import nn

import wellcar
from support import jobs
from support.callbacks import StopAt, with_callback
from support.media import prepared, tiny_decoder, write_records
from support.toy import series
from wellcar.engine.distributed.world import World
from wellcar.engine.session import RunIO
from wellcar.journal.reader import history
from wellcar.worker.assembly import assemble


def line(folder, callbacks=(), **settings):
    """A weight of 1 on inputs of 3, whose first gradient is 18."""
    network = nn.Linear(1, 1, bias=False)
    nn.init.ones_(network.weight)
    batches, optimizer = [(torch.full((2, 1), 3.0), torch.zeros(2, 1))] * 4, torch.optim.SGD(network.parameters(), 0.5)
    trainer = wellcar.Trainer(output_dir=folder, log_every=1, callbacks=callbacks, **settings)
    trainer.run(batches, network, optimizer, nn.MSELoss(), 1)


def test_grad_norm_is_the_norm_before_clipping_and_is_logged_only_with_clipping(tmp_path):
    line(tmp_path / "clipped", clip_norm=1)
    assert series(tmp_path / "clipped", "grad_norm") == pytest.approx({1: 18, 2: 9, 3: 0, 4: 0}, abs=1e-4)
    line(tmp_path / "plain")
    assert series(tmp_path / "plain", "grad_norm") == {}


def test_a_grad_norm_that_the_user_logs_stays_theirs(tmp_path):
    class Own(wellcar.Callback):
        def on_step(self, run):
            wellcar.log({"grad_norm": -1})

    line(tmp_path, [Own()], clip_norm=1)
    metrics = [item["values"] for item in history(tmp_path / "journal.jsonl") if item["kind"] == "metrics"]
    assert [values["grad_norm"] for values in metrics if "grad_norm" in values] == [-1] * 4


def test_tokens_per_sec_counts_each_real_token_once(tmp_path):
    texts = ["the great", "we saw it was very dull today", "so"] * 7
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in texts])
    settings = {"model": tiny_decoder(tmp_path / "model"), "validation_fraction": 0, "max_length": 16, "epochs": 1}
    task = prepared("lm", tmp_path, {"train": data}, batch_size=2, **settings)
    run = assemble(task, World(torch.device("cpu")), RunIO(), None)
    metrics = run.run(lambda result: None).metrics
    tokens = sum(len(task.tokenizer(text)["input_ids"]) + 1 for text in texts)
    seconds = run.state.batches.samples / metrics["samples_per_sec"]
    assert metrics["tokens_per_sec"] * seconds == pytest.approx(tokens)


def test_the_new_metric_definitions_leave_the_user_as_much_room_as_before():
    assert "tokens_per_sec" in [item["Name"] for item in wellcar.metric_definitions()]
    assert len(wellcar.metric_definitions(*(f"own_{number}" for number in range(18)))) == 40


def optimizer_steps(folder):
    trace = json.loads(gzip.decompress((folder / "profile.json.gz").read_bytes()))
    return sum(event["name"] == "aten::_fused_adamw_" for event in trace["traceEvents"])


@pytest.mark.parametrize(("steps", "traced"), [(18, "6 to 8"), (6, "4 to 6"), (2, "1 to 2")])
def test_a_profile_traces_a_few_steps_and_changes_no_weight(train, tmp_path, capsys, steps, traced):
    profiled = train(folder="run", wellcar_profile=True, max_steps=steps)
    assert f"Profile of steps {traced}:" in capsys.readouterr().err
    assert optimizer_steps(tmp_path / "run") == min(3, steps)
    artifacts = [item["path"] for item in history(tmp_path / "run" / "journal.jsonl") if item["kind"] == "artifact"]
    assert "profile.json.gz" in artifacts
    jobs.assert_same_weights(profiled.weights, train(max_steps=steps).weights)


def test_the_library_wants_a_folder_for_its_profile():
    with pytest.raises(wellcar.UserError, match="pass output_dir"):
        line(None, profile=True)


@pytest.mark.parametrize("step", [6, 8])
def test_a_stop_spends_no_time_on_a_trace(train, capsys, step):
    assert not train(with_callback(StopAt(step)), folder="run", wellcar_profile=True).complete
    assert "there is no new trace" in capsys.readouterr().err
    assert not torch.autograd._profiler_enabled()
