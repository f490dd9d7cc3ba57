"""Which job this is: the settings that count towards its fingerprint, and the stored job that it goes on with."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.secrets import HIDDEN, is_secret, redact, seal
from wellcar.job.channel import Channel
from wellcar.job.fingerprint import Identity
from wellcar.job.job import Folders
from wellcar.settings.schema import Settings, affects_result
from wellcar.staging.folders import choose_folders
from wellcar.staging.request import Request
from wellcar.storage.checkpoint_folder import find_checkpoints, has_begun, job_store, stored_events
from wellcar.storage.store import Store


def counted(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a shared setting None means "not given". For one of a task's own it can be a choice."""
    return {
        name: value
        for name, value in given.items()
        if affects_result(name.removeprefix("no_")) and (value is not None or name not in Settings.model_fields)
    }


def identify(settings: Mapping[str, Any], data: Mapping[str, str], code: str) -> Identity:
    """A credential may be replaced while a job runs, so it does not count. Other hidden values count by a seal."""
    shown = {name: redact(value) for name, value in settings.items() if not is_secret(name)}
    telling = redact(settings, doubtful=False)
    if ignored := [name for name, value in telling.items() if HIDDEN in str(value)]:
        console.say(f"The secret in {', '.join(ignored)} is no part of the fingerprint: changing it makes no new job.")
    withheld = {name: seal(name, value) for name, value in telling.items() if value != shown.get(name, HIDDEN)}
    return Identity(shown, data, code, withheld)


def place_job(
    request: Request, label: str, identity: Identity, channels: Mapping[str, Channel]
) -> tuple[str, Identity, Folders]:
    """The run's name, the identity that it goes by, and its folders."""
    settings = request.settings

    def placed(identity: Identity) -> tuple[str, Folders, Store]:
        name = f"{settings.run_name or label}-{identity.fingerprint[:8]}"
        folders = choose_folders(request, name, channels)
        return name, folders, job_store(folders.checkpoints, identity, bool(settings.script))

    sealed, unsealed = (dataclasses.replace(identity, sealed=choice) for choice in (True, False))
    identity = sealed
    with contextlib.suppress(OSError):  # Opening the run reports it.
        is_new = identity.withheld and not settings.fresh and not has_begun(placed(sealed)[2])
        if is_new and _began_unsealed(placed(unsealed)[2], identity):
            identity = unsealed
    name, folders, _ = placed(identity)
    return settings.run_name or request.platform.job_name or name, identity, folders


def earlier_store(outputs: Path, identity: Identity) -> Store | None:
    """This job's checkpoints among an earlier run's outputs."""
    if store := find_checkpoints(outputs, dataclasses.replace(identity, sealed=True)):
        return store
    store = find_checkpoints(outputs, dataclasses.replace(identity, sealed=False))
    return store if store and _began_unsealed(store, identity) else None


def _began_unsealed(store: Store, identity: Identity) -> bool:
    """Whether this job was begun there, by a release that left every hidden value out of the fingerprint."""
    starts = stored_events(store, ["start"])
    if starts and "withheld" not in starts[-1]:
        console.warn(
            f"The job in {store.location} was begun by an earlier wellcar, which kept no trace of "
            f"{', '.join(identity.withheld)}. It goes on as if nothing had changed. If something has, give --fresh."
        )
        return True
    return bool(starts) and starts[-1]["withheld"] == identity.withheld
