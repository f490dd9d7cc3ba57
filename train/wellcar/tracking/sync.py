"""Deliver the journal of a job that is over."""

import os
import time
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.base.locks import locked
from wellcar.journal.events import FILE_NAME
from wellcar.journal.facts import Facts, LaterFormatError
from wellcar.journal.reader import tail
from wellcar.settings.schema import TrackingSettings
from wellcar.settings.values import validate
from wellcar.tracking.relay.courier import destination_of
from wellcar.tracking.relay.plan import BUILT_IN, Plan, plan_tracking, title
from wellcar.tracking.relay.process import lock
from wellcar.tracking.relay.receipt import read_receipt
from wellcar.tracking.relay.relay import Relay, destinations
from wellcar.tracking.trackers.mlflow_store import DATABASE

# These name a sweep's own run, so its trials must not see them.
RUN_VARIABLES = ("MLFLOW_RUN_ID", "WANDB_RUN_ID")


def sync_with_trials(output: Path, changes: dict[str, Any], seconds: float) -> bool:
    """Sync a run and, if it is a sweep, its trials. Returns whether everything was delivered."""
    until = time.monotonic() + seconds
    complete = sync(output, changes, seconds)
    journal = _journal(output)
    # A trial that finds no parent run in MLflow would make one of its own.
    if complete or not read_receipt(journal.parent, "mlflow").error:
        complete &= _sync_trials(journal, changes, until)
    return complete


def sync(output: Path, changes: dict[str, Any], seconds: float, sweep: Path | None = None) -> bool:
    """`sweep` is the output folder of the sweep that this run is a trial of, and has just been synced."""
    journal = _journal(output)
    try:
        facts = Facts().read(journal) if journal.is_file() else Facts()
    except (OSError, LaterFormatError) as error:
        raise UserError(f"Cannot read the run. {error}") from None
    if not facts.starts:
        raise UserError(f"{output} holds no run. Give a job's output folder: the one with {FILE_NAME}.")
    output = journal.parent
    if not os.access(output, os.W_OK):
        raise UserError(f"Cannot write to {output}, where sync notes what it delivers. Sync a copy, or chown it.")
    _check_over(output)
    plan, settings = _plan(facts.starts[-1].get("tracking") or {}, changes, output, sweep or output)
    if sweep:
        if not plan["trackers"]:
            return True  # AzureML's own tracker takes a sweep, but not its trials.
        settings = _under(sweep, settings)
    if not plan["trackers"]:
        raise UserError("This run had no tracker. Name one, as in: --trackers mlflow")
    due = set()
    for name, options in destinations(plan["trackers"]).items():
        _check_idle(output, name)
        receipt = read_receipt(output, name)
        same = (receipt.run, receipt.destination) == (facts.starts[0]["run"], destination_of(options))
        # The embedded store is always opened: it may have moved, or be gone.
        whole = same and receipt.complete_at == facts.offset and not receipt.skipped
        if whole and "store" not in options and not changes:
            console.say(f"{title(name)} has everything already.")
        else:
            due.add(name.removesuffix("-parent"))
    trackers = {name: options for name, options in plan["trackers"].items() if name in due}
    relay = Relay(journal, {"trackers": trackers}, settings, later=True)
    complete = relay.finish(seconds)
    for name, receipt in relay.receipts().items():
        if receipt.complete_at is not None:
            but = f" but {', '.join(receipt.skipped)}" if receipt.skipped else ""
            console.say(f"{title(name)} has everything{but}. Points sent now: {receipt.sent:,}.")
            complete = complete and not receipt.skipped
    if failure := relay.registration_failure():
        console.write(f"Error: {failure}")
    return complete and not failure


def _journal(output: Path) -> Path:
    return (output if output.is_file() else output / FILE_NAME).resolve()


def _sync_trials(journal: Path, changes: dict[str, Any], until: float) -> bool:
    """Take the trials from the journal. The folder may hold an earlier sweep's too, or lack some on a new machine."""
    named = dict.fromkeys(journal.parent / item["folder"] for item, _ in tail(journal) if item["kind"] == "trial")
    changes = {name: None if name == "mlflow_run_id" else value for name, value in changes.items()}
    complete = True
    for folder in (folder for folder in named if (folder / FILE_NAME).is_file()):
        if (left := until - time.monotonic()) <= 0:
            console.warn("The time ran out before all trials were delivered. Run the same command again to go on.")
            return False
        for name in RUN_VARIABLES:
            os.environ.pop(name, None)
        console.say(f"Syncing {folder.name}.")
        complete &= sync(folder, changes, left, journal.parent)
    return complete


def _under(sweep: Path, settings: TrackingSettings) -> TrackingSettings:
    """Point a trial at the sweep's run, whose id differs on another server. A parent given by name needs no change."""
    run_id = read_receipt(sweep, "mlflow").details.get("run_id")
    by_name = any(start["name"] == settings.parent_run for start in Facts().read(sweep / FILE_NAME).starts)
    return settings.model_copy(update={"parent_run": run_id}) if run_id and not by_name else settings


def _plan(stored: Plan, changes: dict[str, Any], output: Path, home: Path) -> tuple[Plan, TrackingSettings]:
    trackers = dict(stored.get("trackers", {}))
    settings = validate(TrackingSettings, {**stored.get("settings", {}), **changes}, ignore_unknown=True)
    old = trackers.get("mlflow", {})
    store = output / old.get("store", ".")
    if not (store / DATABASE).exists() and not (store / "latest").is_symlink():
        store = home  # The run has left the folder that it shared with others.
    if "store" in old:
        trackers["mlflow"] = {**old, "store": os.path.relpath(store, output)}
    if not changes:
        return {"trackers": trackers}, settings
    asked: dict[str, Any] = {"trackers": settings.trackers if "trackers" in changes else ["mlflow"]}
    if "mlflow_uri" in changes:
        asked["mlflow_run_id"] = changes.get("mlflow_run_id")  # An id from the old server means nothing there.
    elif "uri" in old:
        asked["mlflow_uri"] = old["uri"]
    settings = settings.model_copy(update={"experiment": settings.experiment or old.get("experiment"), **asked})
    # A tracker that the run already had keeps its stored options, unless a setting moves it.
    moved = {"mlflow"} if changes.keys() - {"trackers"} else set()
    kept = {name: trackers[name] for name in set(BUILT_IN) - moved if name in trackers and name in asked["trackers"]}
    new = [name for name in asked["trackers"] if name not in kept]
    others = settings.model_copy(update={"trackers": new, "register_model": None})
    plan = plan_tracking(others, offered=(), trial=False, output=output, store=store)
    for warning in plan["warnings"].values():
        console.warn(warning)
    trackers = kept | plan["trackers"]
    return {"trackers": trackers}, settings


def _check_over(output: Path) -> None:
    """A job locks its output folder. Synced while it runs, it would be marked as killed."""
    try:
        with locked(output, shared=True, wait=0):
            pass
    except BlockingIOError:
        raise UserError(f"The job in {output} is still running. Sync it once it is over.") from None


def _check_idle(output: Path, name: str) -> None:
    try:
        # The courier of a job that has only just ended may need a moment to die.
        lock(output, name, wait=3).close()
    except BlockingIOError:
        raise UserError(f"The job in {output} is still running, and delivers to {title(name)} itself.") from None
