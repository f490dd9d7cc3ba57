"""A channel's files, to be read where they lie."""

import hashlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from wellcar.job.channel import Channel, Shard, changed_while_read
from wellcar.job.fingerprint import stream_samples
from wellcar.storage.background import DaemonThreads
from wellcar.storage.block_cache import BlockCache
from wellcar.storage.s3 import S3Object, is_s3, list_objects, read_range
from wellcar.storage.s3_file import S3File

__all__ = ["Shard", "digest_samples", "in_order", "list_folder", "list_prefix", "list_shards", "open_shard"]

_BUFFER_BYTES = 1 << 16
_SAMPLES_AT_ONCE = 16


def list_shards(channel: Channel) -> list[Shard]:
    """All of the channel's files, in the same order on every host."""
    return list(channel.listing.shards) if channel.listing else list_folder(channel.path)


def open_shard(channel: Channel, shard: Shard) -> IO[bytes]:
    """A buffered file that can seek. Failures are OSErrors that name it, but a changed file is a UserError."""
    assert shard.location
    if is_s3(shard.location):
        listing = channel.listing
        cache = BlockCache(listing.cache, listing.cache_bytes) if listing and listing.cache else None
        return io.BufferedReader(S3File(_as_object(shard), cache), _BUFFER_BYTES)
    if os.path.getsize(shard.location) != shard.size:
        raise changed_while_read(shard.location)
    return open(shard.location, "rb")


def list_folder(path: Path) -> list[Shard]:
    """`path` may also be one file."""
    root = path if path.is_dir() else path.parent
    files = Channel("", path).files()
    return [Shard(file.relative_to(root).as_posix(), file.stat().st_size, str(file)) for file in files]


def list_prefix(url: str) -> list[Shard]:
    return in_order([Shard(name, found.size, found.url, found.etag) for name, found in list_objects(url).items()])


def in_order(shards: Sequence[Shard]) -> list[Shard]:
    """That of a walk through folders. S3 puts `a-b` before `a/b`."""
    return sorted(shards, key=lambda shard: shard.name.split("/"))


def digest_samples(shards: Sequence[Shard]) -> dict[str, str]:
    """For those of a channel's files that the fingerprint samples, and that this host can read."""
    wanted = [
        (shard, start, size)
        for shard, ranges in stream_samples(shards)
        for start, size in ranges
        if shard.location and size
    ]
    digests = {shard.name: hashlib.sha256() for shard, _, _ in wanted}
    # On S3 and on a mount of it, each read is a round trip.
    with DaemonThreads(_SAMPLES_AT_ONCE) as threads:
        for (shard, _, _), sample in zip(wanted, threads.map(lambda read: _read(*read), wanted), strict=True):
            digests[shard.name].update(sample)
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _read(shard: Shard, start: int, size: int) -> bytes:
    assert shard.location
    if is_s3(shard.location):
        return read_range(_as_object(shard), start, size)
    with open(shard.location, "rb") as file:
        file.seek(start)
        return file.read(size)


def _as_object(shard: Shard) -> S3Object:
    return S3Object(str(shard.location), shard.size, shard.etag)
