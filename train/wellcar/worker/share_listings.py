"""A streamed ShardedByS3Key channel stays where it is. The hosts exchange only its listing and its samples' digests."""

import dataclasses
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.engine.distributed.world import World, join_world
from wellcar.job.channel import AbsentChannel, Channel, Listing, Shard
from wellcar.job.fingerprint import digest_stream
from wellcar.storage.shards import digest_samples, in_order, list_folder
from wellcar.supervisor.outcome import Outcome


def share_listings(heartbeat: Heartbeat, channels: Sequence[Channel], result: Path) -> Outcome:
    """There is one rank on each host. It leaves the listed channels in `result`, for its supervisor."""
    heartbeat.beat(Phase.PREPARING_DATA)
    world = join_world(torch.device("cpu"))
    result.write_bytes(pickle.dumps([_listed(channel, world) for channel in channels]))
    world.barrier()
    return Outcome()


def _listed(channel: Channel, world: World) -> Channel:
    own = {shard.name: shard for shard in list_folder(channel.path)} if channel.path.exists() else {}
    sizes = world.broadcast(world.gather({name: shard.size for name, shard in own.items()}))
    owners = _owners(channel, sizes)
    # SageMaker's local mode gives every host every file. In any other case a file has one reader.
    everywhere = all(len(host) == len(owners) for host in sizes)
    shards = in_order(
        [
            own[name] if everywhere or owner == world.rank else Shard(name, sizes[owner][name], None)
            for name, owner in owners.items()
        ]
    )
    digests = world.broadcast(world.gather(digest_samples(shards)))
    samples = {name: digest for host in digests for name, digest in host.items()}
    listing = Listing(str(channel.path), tuple(shards), digest_stream(shards, samples), spread=not everywhere)
    listing.check(channel.name)
    counts = ", ".join(str(len(host)) for host in sizes)
    console.say(f"Streaming channel {channel.name}: {listing.amount}. The hosts have {counts} files.")
    if everywhere:
        return dataclasses.replace(channel, listing=listing)
    return AbsentChannel(channel.name, streamed=True, listing=listing)


def _owners(channel: Channel, sizes: Sequence[dict[str, int]]) -> dict[str, int]:
    owners: dict[str, int] = {}
    for rank, host in enumerate(sizes):
        for name, size in host.items():
            if sizes[owners.setdefault(name, rank)][name] != size:
                raise UserError(
                    f"Channel {channel.name}: hosts {owners[name]} and {rank} have different files that are both "
                    f"named {name}. Give each file a name of its own."
                )
    return owners
