"""A task on a channel of which each host has other files."""

import pytest

from support.passes import on_ranks
from support.shard_task import Numbered
from support.shards import write_numbered
from wellcar import Channel, Shards, UserError
from wellcar.engine.session import RunIO
from wellcar.engine.task import build_task
from wellcar.worker.assembly import assemble
from wellcar.worker.share_listings import _listed


class Counting(Numbered):
    def prepare(self, train):
        return sorted(record["id"] for record in Shards(train))


class Listed(Numbered):
    def dataset(self, channel):
        return list(super().dataset(channel))


class HeldOut(Numbered):
    def datasets(self):
        shards = self.dataset(self.channels["train"])
        return {"train": shards, "validation": list(shards)[:2]}


def test_prepare_runs_on_a_host_with_data_and_a_list_of_one_hosts_samples_is_refused(tmp_path, capfd):
    for host, file in enumerate(sorted(write_numbered(tmp_path / "all", "jsonl", [3, 3]).iterdir()), 1):
        (tmp_path / f"host-{host}").mkdir()
        file.rename(tmp_path / f"host-{host}" / file.name)

    def body(world):
        channels = {"train": _listed(Channel("train", tmp_path / f"host-{world.rank}", True), world)}
        counting, listed, held_out = (
            build_task(kind, kind.Settings(), channels, tmp_path) for kind in (Counting, Listed, HeldOut)
        )
        assemble(counting, world, RunIO(None, None), None)
        for task, name in (listed, "train"), (held_out, "validation"):
            with pytest.raises(UserError, match=f"The {name} set is read by index.*own files of channel train"):
                assemble(task, world, RunIO(None, None), None)
        return counting.state

    assert on_ranks(3, tmp_path, body) == [[0, 1, 2]] * 3
    assert "gives only this host's 1 of its 2 shards" in capfd.readouterr().err
