"""The loop on wellcar.Shards, in this process."""

import json

import pytest
import torch

from support.jobs import assert_same_weights
from support.shard_task import Numbered, sample
from support.shards import write_numbered, write_shard
from wellcar import Channel, Shards, UserError
from wellcar.engine.checkpoint.checkpoints import Checkpoints
from wellcar.engine.distributed.world import World
from wellcar.engine.session import RunIO
from wellcar.engine.task import build_task
from wellcar.storage.store import FolderStore
from wellcar.worker.assembly import assemble


@pytest.fixture
def run(tmp_path):
    """An epoch is seven batches of 8 and one more sample."""
    data = write_numbered(tmp_path / "data", "jsonl", [30, 7, 20])

    def train(folder, kind=Numbered, **settings):
        channels = {name: Channel(name, data) for name in ("train", "validation")}
        task = build_task(kind, kind.Settings(**settings), channels, tmp_path)
        checkpoints = Checkpoints(FolderStore(str(tmp_path / folder)), 1)
        session = assemble(task, World(torch.device("cpu")), RunIO(None, checkpoints), checkpoints.newest())
        return session.run(lambda result: None), session.state

    return train


def test_neither_workers_nor_a_pause_change_the_weights(run):
    whole, state = run("whole", max_steps=17)
    assert whole.metrics["val_count"] == whole.metrics["val_distinct"] == 57
    assert (state.epoch, state.batches.position) == (2, 3)
    expected = state.optimizer.state_dict()["state"]
    for steps, workers in ((3, 2), (7, 0), (9, 0), (17, 1)):
        _, state = run("paused", max_steps=steps, workers=workers)
    assert_same_weights(state.optimizer.state_dict()["state"], expected)


def test_a_batch_that_does_not_fit_is_taken_again_and_no_sample_is_lost(run):
    seen = []

    class Watched(Numbered):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            seen.extend(batch["id"].tolist() * model.training)
            return loss

    result, state = run("small", Watched, epochs=1, fits=4, workers=1)
    assert state.batches.micro_batch_size == 4
    assert sorted(seen) == list(range(57))
    assert result.metrics["val_count"] == result.metrics["val_distinct"] == 57


@pytest.mark.parametrize(("ending", "flat"), [("parquet", True), ("parquet", False), ("tar", False)])
@pytest.mark.parametrize("settings", [{"workers": 1}, {"fits": 4}], ids=str)
def test_a_transform_may_change_its_record_though_a_batch_is_loaded_twice(run, tmp_path, ending, flat, settings):
    write_shard(tmp_path / "other" / f"a.{ending}", [{"id": one if flat else [one]} for one in range(16)])
    seen = []

    def changing(record):
        record = json.loads(record.pop("json")) if ending == "tar" else record
        holder, key = (record, "id") if flat else (record["id"], 0)
        holder[key] += 100
        return sample({"id": holder[key]})

    class Changing(Numbered):
        def datasets(self):
            return {"train": Shards(Channel("train", tmp_path / "other"), changing)}

        def loss(self, model, batch):
            loss = super().loss(model, batch)
            seen.extend(batch["id"].tolist())
            return loss

    run("changing", Changing, epochs=1, **settings)
    assert sorted(seen) == list(range(100, 116))


def test_a_wrapper_that_passes_attributes_on_is_not_taken_for_its_shards(run):
    class Even:
        def __init__(self, shards):
            self.shards = shards

        def __getattr__(self, name):
            return getattr(self.shards, name)

        def __iter__(self):
            return (one for one in self.shards if one["id"] % 2 == 0)

    class Wrapped(Numbered):
        def dataset(self, channel):
            return Even(super().dataset(channel))

    assert run("wrapped", Wrapped, epochs=1)[0].metrics["val_count"] == 29


def test_other_shards_than_the_checkpoint_was_reading_are_refused(run, tmp_path):
    run("changed", max_steps=2)
    (tmp_path / "data" / "part-001.jsonl").unlink()
    with pytest.raises(UserError, match="not those that this job's checkpoint was reading"):
        run("changed", max_steps=4)
