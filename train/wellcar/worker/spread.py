"""What differs for a task when each host has only its own files of a channel: one that is sharded and streamed."""

from collections.abc import Mapping
from typing import Any

from wellcar.base.errors import UserError
from wellcar.data.shards.files import ShardFiles
from wellcar.engine.batches.dataset import is_indexed
from wellcar.engine.distributed.world import World
from wellcar.job.channel import Channel


def preparing_rank(channels: Mapping[str, Channel], world: World) -> int:
    """The first that has training data. Every rank must call this."""
    if "train" not in _spread(channels):
        return 0
    return world.everyones(any(ShardFiles(channels["train"]).held())).index(True)


def check_indexed_sets(channels: Mapping[str, Channel], datasets: Mapping[str, Any], world: World) -> None:
    """A rank takes only its share of the indices, so it would skip most of a list of its host's samples."""
    if not (spread := _spread(channels)):
        return
    lengths = world.everyones({name: len(data) for name, data in datasets.items() if is_indexed(data)})
    for name in sorted(set().union(*lengths)):
        if name in spread or len({one.get(name) for one in lengths}) > 1:
            raise UserError(
                f"The {name} set is read by index, so it must be the same on every host, but each host has only its "
                f"own files of channel {name if name in spread else spread[0]}. Return wellcar.Shards(channel) itself, "
                "or do not stream that channel."
            )


def _spread(channels: Mapping[str, Channel]) -> list[str]:
    return [name for name, channel in channels.items() if channel.listing and channel.listing.spread]
