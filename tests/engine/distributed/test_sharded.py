"""A group of one rank is enough to make tensors sharded ones, which many operations do not support."""

import pytest
import torch
import torch.distributed as dist

from support.tagger import Tagger
from wellcar.engine.distributed import parallel, sharding


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    dist.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=0, world_size=1)
    build = parallel.Parallel.__init__

    def shard_anyway(self, task, model, world, **options):
        build(self, task, model, world, **options)
        self.sharded = True
        sharding.shard(self._objective, task.settings, world, None)

    yield lambda: monkeypatch.setattr(parallel.Parallel, "__init__", shard_anyway)
    dist.destroy_process_group()


class Unscored(Tagger):
    def datasets(self):
        return {"train": self.dataset(self.channels["train"])}


@pytest.mark.parametrize(
    "settings",
    [
        *({"optimizer": name} for name in ("adamw", "adam", "sgd", "adagrad", "rmsprop")),
        {"precision": "fp16"},
        {"precision": "fp16", "optimizer": "sgd"},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_every_optimizer_and_precision_steps_sharded_weights(train, sharded, settings):
    settings = {"max_steps": 6, "clip_norm": 1, "micro_batch_size": 4, "weight_decay": 0.1, "lr": 0.002, **settings}
    expected = train(Unscored, **settings)
    sharded()
    torch.testing.assert_close(train(Unscored, **settings).weights, expected.weights, rtol=1e-3, atol=1e-4)
