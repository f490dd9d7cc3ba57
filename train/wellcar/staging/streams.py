"""Channels that are read where they lie: which ones they are, and their listings."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.errors import UserError, did_you_mean
from wellcar.job.channel import AbsentChannel, Channel, Listing
from wellcar.job.code import may_declare
from wellcar.job.fingerprint import digest_stream
from wellcar.settings.stream import CACHE, STREAM, has_prefix, read_stream, setting_of, stream_names
from wellcar.settings.values import canonical, literal, short_name
from wellcar.staging.place import past_latest
from wellcar.staging.project import project_channel
from wellcar.staging.request import Request, standard_name
from wellcar.storage.background import reason
from wellcar.storage.block_cache import usual_limit
from wellcar.storage.location import bring_here
from wellcar.storage.s3 import is_s3
from wellcar.storage.shards import digest_samples, list_folder, list_prefix


def given_stream(request: Request) -> dict[str, Any]:
    """The values that are spelled like `stream` or `stream_cache`. A pipeline's own parameter is not among them."""
    return {
        name: value
        for name, value in request.values.items()
        if setting_of(name) and not request.settings.script
        if has_prefix(name) or canonical(name) not in request.optional
    }


def perhaps_streamed(request: Request) -> set[str]:
    """The channels that must not be fetched before it is known whose setting `stream` is."""
    names: set[str] = set()
    for name, value in given_stream(request).items():
        with contextlib.suppress(UserError):
            names.update(channel_names({name: value}, request.sources))
    return (names & request.sources.keys()) - _not_data(request)


def our_values(given: Mapping[str, Any], task: tuple[Path, str] | None) -> dict[str, Any]:
    """`task` is the file and the name of a user's class, which keeps the short names that it may declare."""
    return {
        name: value
        for name, value in given.items()
        if has_prefix(name) or not task or not may_declare(*task, short_name(str(setting_of(name))), variables=False)
    }


def channel_names(values: Mapping[str, Any], channels: Collection[str]) -> list[str]:
    names = stream_names(read_stream(values))
    return sorted({name if name in channels else standard_name(name, ()) for name in names})


def settle(request: Request, ours: Mapping[str, Any]) -> tuple[Request, list[str]]:
    """The request with one spelling of our values, so that all make the same job, and the channels to stream."""
    if not ours:
        return request, []
    names, cache = channel_names(ours, request.sources), read_stream(ours).wellcar_stream_cache
    check_names(names, request.sources, _not_data(request))
    values = {name: value for name, value in request.values.items() if name not in ours}
    values |= {STREAM: names} if names else {}
    settings = request.settings
    if cache is not None:
        values[CACHE], settings = int(cache), settings.model_copy(update={CACHE: cache})
    return dataclasses.replace(request, values=values, settings=settings), names


def check_names(names: Collection[str], channels: Collection[str], not_data: Collection[str] = ()) -> None:
    for name in names:
        if name not in channels:
            advice = did_you_mean(name, channels) or f" The job's channels are: {', '.join(channels) or 'none'}."
            raise UserError(f"Setting stream names {name!r}, which is no channel.{advice}")
        if name in not_data:
            raise UserError(f"Channel {name} holds a model or the job's code, so it cannot be streamed. Leave it out.")


def open_stream(request: Request, name: str, scratch: Path) -> Channel:
    """List a channel. One that is spread over the hosts is left for them to list together."""
    source = request.sources[name]
    if is_s3(source.location):
        listing = _listing(name, source.location)
        limit = request.settings.wellcar_stream_cache
        # Under an outside launcher, each rank has a scratch folder of its own.
        share = (usual_limit(scratch) if limit is None else limit) // request.cluster.local_size
        listing = dataclasses.replace(listing, cache=scratch / "stream-cache", cache_bytes=share)
        return AbsentChannel(name, streamed=True, listing=listing)
    path = past_latest(bring_here(f"Channel {name}", source.location, scratch))
    if source.sharded and request.cluster.size > 1:
        return Channel(name, path, streamed=True)
    return Channel(name, path, streamed=True, listing=_listing(name, str(path)))


def _listing(name: str, location: str) -> Listing:
    try:
        shards = list_prefix(location) if is_s3(location) else list_folder(Path(location))
        listing = Listing(location, tuple(shards), digest_stream(shards, digest_samples(shards)))
    except OSError as error:
        advice = "Check the path and credentials." if is_s3(location) else "Check the path or mount."
        raise UserError(f"Channel {name}: cannot read {error.filename}: {reason(error)}. {advice}") from None
    listing.check(name)
    console.say(f"Streaming channel {name} from {location}: {listing.amount}.")
    return listing


def _not_data(request: Request) -> set[str]:
    values = {canonical(name): literal(value) for name, value in request.values.items()}
    pretrained = str(values.get("model"))
    holders = {name for name, source in request.sources.items() if pretrained in (name, source.location)}
    project = request.settings.source_dir and project_channel(request.settings.source_dir, request.sources)
    return {"init_from", "model", *holders, *([project] if project else [])}
