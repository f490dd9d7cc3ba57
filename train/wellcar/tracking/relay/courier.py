"""Deliver one journal to one tracker, trying again until told to stop."""

import contextlib
import functools
import json
import random
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.base.secrets import redact, scrub
from wellcar.journal.events import flatten
from wellcar.journal.facts import Facts
from wellcar.journal.writer import matches
from wellcar.settings.schema import TrackingSettings, without_idle_tracking
from wellcar.tracking.relay.backlog import Backlog, Batch
from wellcar.tracking.relay.plan import make_tracker
from wellcar.tracking.relay.progress import Progress
from wellcar.tracking.relay.receipt import Receipt, append_log, checksum, read_receipt, write_receipt
from wellcar.tracking.tracker import RunInfo, Tracker, digest, error_text, text

_POLL_SECONDS = 2.0
_LONGEST_PAUSE = 15.0
_TRIES_LATER = 5
_TURN_SECONDS = 2.0
_ABANDONED = "The job ended without a word: its process was killed, or its machine went away."


@dataclass
class Courier:
    name: str
    journal: Path
    options: Mapping[str, Any]
    settings: TrackingSettings
    session: str
    later: bool = False
    """This is `wellcar sync`: the job is over, whether or not it said so."""
    live: Any = None
    finishing: threading.Event = field(default_factory=threading.Event)
    """Nothing more will be appended."""
    stopped: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.output = self.journal.parent
        self.facts = Facts()
        self.receipt = Receipt(session=self.session)
        self._tracker: Tracker | None = None
        self._backlog: Backlog | None = None
        self._batch: Batch | None = None
        self._resumed = False
        self._cursor = (0, 0)
        self._uploaded: dict[str, int] = {}
        self._passed_over: list[Mapping[str, Any]] = []
        self._told: dict[str, Any] = {}
        self._errors: list[Exception] = []
        self._logged: set[type] = set()
        # A live run's courier is a thread of the user's process, whose children have other work.
        self._progress = Progress(self._note_progress, children=self.live is None)
        self._model: Path | None = None

    def run(self) -> None:
        try:
            self._deliver()
        except BaseException as error:
            self._log(error)
            self.receipt.error = _describe(error)
            self._save()

    def warn(self, message: str) -> None:
        if (message := scrub(message)) not in self.receipt.warnings:
            self.receipt.warnings.append(message)

    def _deliver(self) -> None:
        failures = 0
        while not self.stopped.is_set():
            last, sent = self.finishing.is_set(), self.receipt.sent
            self._errors.clear()
            caught_up = self._turn()
            if last and caught_up and not self._errors and self._attempt(self._close):
                self.receipt.complete_at = self.facts.offset
            self.receipt.error = _describe(self._errors[0]) if self._errors else ""
            self._save()
            if self.receipt.sent > sent:
                failures = 0
            failures = failures + 1 if self._errors else 0
            hopeless = all(map(self._is_refusal, self._errors)) or (self.later and failures >= _TRIES_LATER)
            if last and caught_up and hopeless:
                if self._errors and self._backlog:
                    self._attempt(self._close)
                return
            pause = min(_LONGEST_PAUSE, 2 ** min(failures, 8) / 2) * random.uniform(0.5, 1)
            if last:
                # A job is billed while it waits for this courier, so the pause is short.
                self.stopped.wait(min(pause, _LONGEST_PAUSE if self.later else 2.0) if failures else 0)
            elif caught_up:
                self.finishing.wait(pause if failures else _POLL_SECONDS)

    def _turn(self) -> bool:
        """Send each kind of data separately, so that a refusal holds up no other. False if points are still waiting."""
        if not self._attempt(self._open):
            return True
        assert self._tracker
        tracker = self._tracker
        self._attempt(lambda: self._tell("tags", self._tags(), tracker.log_tags))
        self._attempt(lambda: self._tell("params", without_idle_tracking(self.facts.params), tracker.log_params))
        caught_up = not self._attempt(self._send_points) or self._batch is None
        # The status goes before a long backlog or a large model can use up the deadline.
        self._attempt(self._send_status)
        if caught_up or (self.settings.register_model and self._has_finished()):
            self._upload()
        return caught_up

    def _has_finished(self) -> bool:
        return self.facts.status is not None and self.facts.status["status"] == "finished"

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            self._log(error)
            self._errors.append(error)
            return False
        return True

    def _log(self, error: BaseException) -> None:
        """Only the first error of each type gets a traceback, since an outage repeats the same error for hours."""
        console.debug(f"{self.name} failed: {_describe(error)}.")
        if type(error) not in self._logged:
            self._logged.add(type(error))
            append_log(self.output, self.name, f"{time.ctime()}: {''.join(traceback.format_exception(error))}")

    def _is_refusal(self, error: Exception) -> bool:
        return isinstance(error, UserError) or self._tracker is None or self._tracker.is_refusal(error)

    def _open(self) -> None:
        self.facts.read(self.journal)
        if self._backlog:
            return
        first, latest = self.facts.starts[0], self.facts.starts[-1]
        if self._tracker is None:
            self._load_receipt()
            self._resumed = self.later or len(self.facts.starts) > 1 or bool(self.receipt.details)
            run = RunInfo(
                id=first["run"],
                name=self.settings.run_name or latest["name"],
                started=first["time"],
                resumed=self._resumed,
                output=self.output,
                settings=self.settings,
                warn=self.warn,
                options=self.options,
                live=self.live,
            )
            self._tracker = make_tracker(self.name, run)
        tracker, receipt = self._tracker, self.receipt
        details = {name: scrub(str(value)) for name, value in (tracker.open() or {}).items()}
        if details.get("run_id") != receipt.details.get("run_id"):
            receipt.points, receipt.offset, receipt.attempt, receipt.held, receipt.uploaded = 0, 0, 0, {}, {}
        receipt.details = details
        if self._resumed and (receipt.attempt != latest["time"] or tracker.buffers):
            receipt.held = dict(tracker.held())
        receipt.attempt = latest["time"]
        console.debug(f"{self.name} opened {details}, and goes on after point {receipt.points}.")
        self._cursor, self._uploaded = (receipt.points, receipt.offset), dict(receipt.uploaded)
        self._save()
        self._backlog = Backlog(
            self.journal,
            origin=self.facts.origin,
            done=receipt.points,
            held=receipt.held,
            tracker=tracker,
            name=self.name,
        )

    def _load_receipt(self) -> None:
        run, destination = self.facts.starts[0]["run"], destination_of(self.options)
        old = read_receipt(self.output, self.name)
        new = self.receipt = Receipt(run, destination, session=self.session)
        if (old.run, old.destination, old.checksum) == (run, destination, checksum(self.journal, old.offset)):
            new.details, new.attempt, new.held, new.uploaded = old.details, old.attempt, old.held, old.uploaded
            new.points, new.offset = old.points, old.offset

    def _tell(self, what: str, values: Any, send: Callable[[Any], None]) -> None:
        if values and values != self._told.get(what):
            send(values)
            self._told[what] = values

    def _tags(self) -> dict[str, str]:
        monitor = (self.facts.begin or {}).get("monitor")
        tags = {"monitor": monitor} | flatten(redact(self.settings.tags or {})) | self.facts.tags
        return {name: text(value) for name, value in tags.items() if value is not None}

    def _send_points(self) -> None:
        """If the turn ends before the backlog does, `_batch` holds the next batch to send."""
        assert self._tracker and self._backlog
        until = time.monotonic() + _TURN_SECONDS
        self._batch = self._batch or self._backlog.take()
        while (batch := self._batch) and time.monotonic() < until and not self.stopped.is_set():
            (self._tracker.log_metrics if batch.kind == "metrics" else self._tracker.log_histograms)(batch.points)
            console.debug(f"{self.name} took {len(batch.points)} points, up to point {batch.count}.")
            self.receipt.sent += len(batch.points)
            self._cursor = (batch.count, batch.offset)
            self._batch = None
            if not self._tracker.buffers:
                self._confirm()
            self._batch = self._backlog.take()

    def _send_status(self) -> None:
        assert self._tracker
        tracker, ending = self._tracker, self.facts.status
        if ending:
            status = (ending["status"], text(ending.get("message") or ""), ending["time"])
        elif self.later:
            status = ("killed", _ABANDONED, int(self.journal.stat().st_mtime * 1000))
        else:
            status = ("running", "", self.facts.starts[-1]["time"])
        self._tell("status", status, lambda values: tracker.set_status(*values))
        if status[0] != "running" and not tracker.buffers and not self.receipt.status_sent:
            self.receipt.status_sent = True
            self._save()

    def _upload(self) -> None:
        events = sorted(self.facts.artifacts.values(), key=lambda item: item["role"] != "file")
        for item in events:
            # A model is written as the job ends, and must not get ahead of the status.
            due = item["role"] != "model" or self.facts.status or self.later
            done = self._uploaded.get(item["path"]) == item["time"] or item in self._passed_over
            if due and not done and not self.stopped.is_set():
                self._attempt(functools.partial(self._upload_one, item))

    def _upload_one(self, item: Mapping[str, Any]) -> None:
        assert self._tracker
        path, recent = (self.output / item["path"]).resolve(), item["time"] >= self.facts.starts[-1]["time"]
        if path.exists() and ((recent and not self.later) or matches(path, item.get("stamp", {}))):
            self._model = path if item["role"] == "model" else self._model
            with self._watching(item["role"] == "model"):
                self._tracker.log_artifact(path, item["role"])
        elif item["role"] != "checkpoint" and recent:
            why = "no longer holds this run's model" if path.exists() else "is not there"
            self.warn(f"{path} {why}, so it was not uploaded. If you put it back, wellcar sync sends it.")
            self._passed_over.append(item)
            self.receipt.skipped.append(path.name)
            return
        self._uploaded[item["path"]] = item["time"]
        if not self._tracker.buffers:
            self._confirm()

    def _close(self) -> None:
        assert self._tracker
        with self._watching(self._tracker.buffers):
            self._tracker.close()
        self._confirm()

    def _watching(self, sends_model: bool) -> contextlib.AbstractContextManager[None]:
        if sends_model and self._model and self._has_finished():
            return self._progress.watching(self._model)
        return contextlib.nullcontext()

    def _note_progress(self, moved_at: float) -> None:
        self.receipt.moved_at = moved_at
        self._save()

    def _confirm(self) -> None:
        self.receipt.points, self.receipt.offset = self._cursor
        self._uploaded = {path: when for path, when in self._uploaded.items() if path in self.facts.artifacts}
        self.receipt.uploaded = dict(self._uploaded)
        self._save()

    def _save(self) -> None:
        # A full disk is no reason to stop delivering.
        with contextlib.suppress(OSError):
            self.receipt.checksum = checksum(self.journal, self.receipt.offset)
            write_receipt(self.output, self.name, self.receipt)


def destination_of(options: Mapping[str, Any]) -> str:
    return digest(json.dumps(options, sort_keys=True), 16)


def _describe(error: BaseException) -> str:
    message = " ".join(error_text(error).split())
    message = message if isinstance(error, UserError) else f"{type(error).__name__}: {message}"
    return scrub(message)[:400].rstrip(".")
