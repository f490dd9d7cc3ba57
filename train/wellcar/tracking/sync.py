"""`wellcar sync`: the relay, run later."""

import argparse
import fcntl
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wellcar.base import console, secrets
from wellcar.base.errors import UserError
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

_FLAGS = ("trackers", "mlflow_uri", "mlflow_run_id", "experiment")
# Each names the one run to log to, which is a sweep's and not its trials'.
RUN_VARIABLES = ("MLFLOW_RUN_ID", "WANDB_RUN_ID")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="wellcar sync",
        description="Deliver what a run's trackers have not received. With settings, send the run somewhere else.",
        allow_abbrev=False,
    )
    parser.add_argument("output_dir", nargs="?", default="outputs/latest", help="default: outputs/latest")
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="default: 1800")
    for name in _FLAGS:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, metavar="VALUE", help=TrackingSettings.model_fields[name].description)
    args = parser.parse_args(argv)
    changes = {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    secrets.remember(changes)
    output, until = Path(args.output_dir), time.monotonic() + args.timeout
    complete = sync(output, changes, args.timeout)
    journal = _journal(output)
    # A trial that finds no parent run in MLflow would make one of its own.
    if complete or not read_receipt(journal.parent, "mlflow").error:
        complete &= _sync_trials(journal, changes, until)
    return 0 if complete else 1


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
    return complete


def _journal(output: Path) -> Path:
    return (output if output.is_file() else output / FILE_NAME).resolve()


def _sync_trials(journal: Path, changes: dict[str, Any], until: float) -> bool:
    """The journal names them: the folder may also hold an earlier sweep's trials, and on a new machine lacks some."""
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
    """On another server, or in a rebuilt store, the sweep's run has another id. Its name holds everywhere."""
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
    # Naming a tracker that the run had only picks it out.
    moved = {"mlflow"} if changes.keys() - {"trackers"} else set()
    kept = {name: trackers[name] for name in set(BUILT_IN) - moved if name in trackers and name in asked["trackers"]}
    others = settings.model_copy(update={"trackers": [name for name in asked["trackers"] if name not in kept]})
    plan = plan_tracking(others, offered=(), trial=False, output=output, store=store)
    for warning in plan["warnings"].values():
        console.warn(warning)
    trackers = kept | plan["trackers"]
    return {"trackers": trackers}, settings


def _check_over(output: Path) -> None:
    """A job locks its output folder. Synced while it runs, it would be marked as killed."""
    descriptor = os.open(output, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"The job in {output} is still running. Sync it once it is over.") from None
    except OSError:
        pass  # Cloud mounts have no locks.
    finally:
        os.close(descriptor)


def _check_idle(output: Path, name: str) -> None:
    try:
        # The courier of a job that has only just ended may need a moment to die.
        if file := lock(output, name, wait=3):
            file.close()
    except BlockingIOError:
        raise UserError(f"The job in {output} is still running, and delivers to {title(name)} itself.") from None
