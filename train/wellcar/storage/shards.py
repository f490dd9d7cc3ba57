"""A channel's files, to be read where they lie."""

from dataclasses import dataclass
from typing import IO

from wellcar.job.channel import Channel


@dataclass(frozen=True)
class Shard:
    name: str
    """Its path within the channel."""
    size: int
    location: str | None
    """A path or an s3:// URL. None if only other hosts were given the file."""


def list_shards(channel: Channel) -> list[Shard]:
    """All of the channel's files, in the same order on every host."""
    root = channel.path if channel.path.is_dir() else channel.path.parent
    return [Shard(file.relative_to(root).as_posix(), file.stat().st_size, str(file)) for file in channel.files()]


def open_shard(channel: Channel, shard: Shard) -> IO[bytes]:
    """A buffered file that can seek. Failures are OSErrors that name it."""
    assert shard.location
    return open(shard.location, "rb")
