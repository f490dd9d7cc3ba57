"""The job's side of the relay: start a courier for each tracker, pass on what they say, and end them in time."""

import contextlib
import os
import shlex
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.journal.events import Event
from wellcar.journal.facts import Facts
from wellcar.journal.reader import tail
from wellcar.journal.writer import Journal
from wellcar.settings.schema import TrackingSettings
from wellcar.tracking.relay.courier import Courier, destination_of
from wellcar.tracking.relay.plan import PARENT, Plan, registrar, title
from wellcar.tracking.relay.process import CourierProcess
from wellcar.tracking.relay.receipt import Receipt, discard_receipts, log_path, read_receipt
from wellcar.tracking.relay.registration import why_unregistered

_SAMPLE_SECONDS = 10
_COUNTING_SECONDS = 0.1
_LOOK_SECONDS = 0.2


class CourierThread:
    """The courier for a run object that the user handed in, which cannot be sent to another process."""

    def __init__(self, courier: Courier) -> None:
        self._thread = threading.Thread(target=courier.run, name=f"wellcar-{courier.name}", daemon=True)
        self._thread.start()
        self.finish, self.stop, self.running = courier.finishing.set, courier.stopped.set, self._thread.is_alive


class Relay:
    """Make one right after the journal's `start` event, and call `finish` after its `status`.

    `live` holds run objects by tracker: `azureml` or `wandb`. `later` is for a job that is over.
    """

    def __init__(
        self,
        journal: Path,
        plan: Plan,
        settings: TrackingSettings,
        live: Mapping[str, object] | None = None,
        *,
        later: bool = False,
    ) -> None:
        self._journal, self._settings, self._later = journal.resolve(), settings, later
        self._temporary = plan.get("temporary", False)
        self._session = uuid.uuid4().hex
        self._said: set[str] = set()
        self._over = threading.Event()
        self._live = {name.removesuffix("_run"): run for name, run in (live or {}).items() if run is not None}
        self._couriers: dict[str, CourierProcess | CourierThread] = {}
        for name, warning in plan.get("warnings", {}).items():
            if name not in self._live and not later:
                console.warn(warning)
        planned = self._planned = destinations(self._with_live(plan["trackers"]))
        self._registers = bool(settings.register_model and registrar(plan["trackers"]))
        self._late: set[str] = set()
        self._lateness = "it did not finish in time"
        if not later and (runs := [item["run"] for item in self._recent() if item["kind"] == "start"]):
            with contextlib.suppress(OSError):
                places = {name: destination_of(options) for name, options in planned.items()}
                discard_receipts(self._journal.parent, runs[-1], places)
        for name, options in planned.items():
            run = self._live.get("azureml" if name == PARENT else name)
            courier = Courier(name, self._journal, options, settings, self._session, later=later, live=run)
            try:
                self._couriers[name] = CourierProcess(courier) if run is None else CourierThread(courier)
            except (OSError, RuntimeError) as error:
                console.warn(f"Cannot start the relay to {title(name)}: {error}. {self._advice(name)}")
        self._watcher = threading.Thread(target=self._watch, name="wellcar-relay", daemon=True)
        if not later:
            self._watcher.start()

    def finish(self, seconds: float | None = None) -> bool:
        """Wait for the couriers until the time is up, and warn of what is missing. True if nothing is.

        Unless `seconds` or the user has set the limit, the time starts anew whenever a model's upload moves.
        """
        try:
            until = time.monotonic() + (self._time_left() if seconds is None else seconds)
            self._over.set()
            if not self._later:
                self._watcher.join(min(0.5, max(0.0, until - time.monotonic()) / 4))
                self._add_report()
            for courier in self._couriers.values():
                courier.finish()
            self._wait(until - 2 * _COUNTING_SECONDS * len(self._couriers))
            if seconds is None and "tracking_timeout" not in self._settings.model_fields_set:
                self._wait_for_uploads()
        except KeyboardInterrupt:
            self._lateness = "a signal ended the wait"
            console.say("Not waiting for the trackers any longer.")
        finally:
            self._late = {name for name, courier in self._couriers.items() if courier.running()}
            for courier in self._couriers.values():
                courier.stop()
        if self._temporary and any(self.receipts().get(name, Receipt()).complete_at is None for name in self._couriers):
            self._keep_journal()
        complete = [self._conclude(name) for name in self._couriers]
        return all(complete)

    def registration_failure(self) -> str | None:
        """After `finish`, for a finished job: if its model should be in the registry and is not, the cause and fix."""
        if not self._registers or not self._settings.register_model:
            return None
        events = list(self._recent())
        if self._later and [item["status"] for item in events if item["kind"] == "status"][-1:] != ["finished"]:
            return None
        models = [item for item in events if item["kind"] == "artifact" and item["role"] == "model"]
        name = registrar(self._planned) or ""
        return why_unregistered(
            self._settings.register_model,
            output=self._journal.parent,
            model=models[-1] if models else None,
            options=self._planned.get(name),
            receipt=self.receipts().get(name, Receipt()),
            lateness=f"{title(name)} has not confirmed it, as {self._cause(name)}",
        )

    def receipts(self) -> dict[str, Receipt]:
        """What this relay's couriers have reported."""
        found = {name: read_receipt(self._journal.parent, name) for name in self._couriers}
        return {name: receipt for name, receipt in found.items() if receipt.session == self._session}

    def _with_live(self, planned: Mapping[str, Any]) -> dict[str, Any]:
        trackers = dict(planned)
        for name, run in self._live.items():
            trackers[name] = {"run_id": str(getattr(run, "id", "")), "with_parent": self._settings.log_to_parent}
        if "azureml" in self._live and trackers.get("mlflow", {}).get("uri", "").startswith("azureml:"):
            del trackers["mlflow"]
        return trackers

    def _watch(self) -> None:
        from wellcar.tracking.system_metrics import Sampler

        with contextlib.suppress(OSError):  # The job itself will report a full disk.
            sampler, started, due = Sampler(), Facts().read(self._journal).starts[0]["time"], 0.0
            while True:
                over = self._over.wait(1)
                # Even the shortest job gets one sample.
                if not due or (time.monotonic() >= due and not over):
                    with contextlib.suppress(OSError):
                        values, step = sampler.sample(gpus=not over), int(time.time() - started / 1000)
                        Journal(self._journal).append("metrics", step=step, scope="system", values=values)
                    due = time.monotonic() + _SAMPLE_SECONDS
                if over:
                    return
                for name, courier in self._couriers.items():
                    if isinstance(courier, CourierProcess) and courier.revive():
                        message = f"{title(name)}: its courier died, and is started again.{self._see_log(name)}"
                        self._warn_once(f"{name} died", message)
                self._pass_on(errors=True)

    def _pass_on(self, errors: bool) -> None:
        for name, receipt in self.receipts().items():
            for warning in receipt.warnings:
                self._warn_once(warning, f"{title(name)}: {warning}")
            if errors and receipt.error:
                self._warn_once(
                    name, f"{title(name)}: {receipt.error}. Training goes on, and the journal keeps it all."
                )

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            console.warn(message)

    def _time_left(self) -> float:
        """The deadline counts from the last step, but saving and scoring the model may use only half of it."""
        timeout = self._settings.tracking_timeout
        steps = [item["time"] for item in self._recent() if item.get("scope") in ("step", "epoch")]
        spent = time.time() - steps[-1] / 1000 if steps else 0
        return timeout - min(max(spent, 0), timeout / 2) - self._time_to_exit()

    def _time_to_exit(self) -> float:
        return min(self._settings.tracking_timeout / 10, 2)

    def _recent(self) -> Iterator[Event]:
        with contextlib.suppress(OSError):
            yield from (item for item, _ in tail(self._journal, max(0, self._journal.stat().st_size - 2**18)))

    def _add_report(self) -> None:
        report = self._journal.with_name("report.html")
        with contextlib.suppress(OSError):
            if self._couriers and report.exists():
                Journal(self._journal).artifact(report)

    def _wait(self, until: float) -> None:
        mention = time.monotonic() + 5
        while (now := time.monotonic()) < until:
            waiting = [name for name, courier in self._couriers.items() if courier.running()]
            if not waiting:
                return
            if now > mention:
                mention = float("inf")
                console.say(f"Waiting up to {until - now:.0f} s more for {' and '.join(map(title, waiting))}.")
            time.sleep(0.02)

    def _wait_for_uploads(self) -> None:
        patience, said = self._settings.tracking_timeout - self._time_to_exit(), False
        while moving := [
            name
            for name, receipt in self.receipts().items()
            if receipt.moved_at and time.monotonic() < receipt.moved_at + patience and self._couriers[name].running()
        ]:
            if not said:
                said = True
                console.say(f"Waiting for as long as the model's upload to {' and '.join(map(title, moving))} moves.")
            time.sleep(_LOOK_SECONDS)

    def _keep_journal(self) -> None:
        """The copy stands beside the folder that is about to go, so that the journal's relative paths still hold."""
        folder = self._journal.parent
        with contextlib.suppress(OSError):
            kept = shutil.copytree(folder, folder.with_name(f"{folder.name}-undelivered"))
            self._journal = kept / self._journal.name

    def _conclude(self, name: str) -> bool:
        self._pass_on(errors=False)
        receipt = self.receipts().get(name) or Receipt()
        if link := receipt.details.get("link"):
            console.say(f"{title(name)}: {link}")
        if receipt.complete_at is not None:
            return True
        cause = receipt.error or self._cause(name)
        missing = self._missing(name, receipt)
        console.warn(f"{title(name)} has not confirmed {missing}: {cause}.{self._see_log(name)} {self._advice(name)}")
        return False

    def _cause(self, name: str) -> str:
        return self._lateness if name in self._late else "its courier died"

    def _see_log(self, name: str) -> str:
        path = log_path(self._journal.parent, name)
        return f" See {path}." if os.path.exists(path) else ""

    def _missing(self, name: str, receipt: Receipt) -> str:
        points, whole, until = 0, True, time.monotonic() + _COUNTING_SECONDS
        with contextlib.suppress(OSError):
            for item, _ in tail(self._journal, receipt.offset):
                points += len(item["values"]) if item["kind"] == "metrics" else 0
                if time.monotonic() > until:
                    whole = False
                    break
        artifacts = [item for item in self._recent() if item["kind"] == "artifact" and item["role"] != "checkpoint"]
        written = {item["path"]: item["time"] for item in artifacts}
        files = {Path(path).name for path, when in written.items() if receipt.uploaded.get(path) != when}
        parts = [f"{'' if whole else 'over '}{points:,} point{'s' * (points != 1)}"] if points else []
        if name != PARENT:
            parts += [*sorted(files)[:6], *([] if receipt.status_sent else ["the run's status"])]
        return ", ".join(parts) or "all of the run"

    def _advice(self, name: str) -> str:
        if ("azureml" if name == PARENT else name) in self._live:
            return f"The journal has it all: {self._journal}"
        if self._later:
            return "Run the same command again to go on."
        return f"To deliver it later, run: wellcar sync {shlex.quote(str(self._journal.parent))}"


def destinations(trackers: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(trackers)
    if trackers.get("azureml", {}).get("with_parent"):
        found[PARENT] = trackers["azureml"]
    return found
