"""In a worker: run the script, pass on its output and our signals, and say how it ended."""

import contextlib
import dataclasses
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from wellcar.job import machine
from wellcar.job.errors import UserError
from wellcar.job.heartbeat import Heartbeat, Phase
from wellcar.job.job import Job
from wellcar.job.script_settings import read_words
from wellcar.journal.events import FILE_NAME
from wellcar.journal.writer import Journal
from wellcar.runtime.children import spawn
from wellcar.runtime.outcome import Outcome
from wellcar.runtime.script.ending import Ending, explain_ending
from wellcar.runtime.script.launch import Launch
from wellcar.runtime.script.mlflow_target import mlflow_variables, spare_artifacts
from wellcar.runtime.script.printed import PrintedMetrics
from wellcar.runtime.script.streams import Stream
from wellcar.tracking.user_log import JOURNAL_VARIABLE

_POLL = 0.1
# A script may be saving at any moment, so a stop gives it the whole of its time.
_PHASE = Phase.SAVING
# After the script has exited, this is how long its background processes may keep its pipes busy.
_DRAIN_SECONDS = 2


def run_script(heartbeat: Heartbeat, job: Job, launch: Launch) -> Outcome:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    heartbeat.beat(_PHASE)
    read_words(job.settings.script_args)  # For the secrets among them.
    journal = Journal(job.folders.output / FILE_NAME)
    printed = PrintedMetrics(journal) if os.environ["RANK"] == "0" else None
    out, err = (Stream(descriptor, printed.see if printed else None) for descriptor in (1, 2))
    oom_kills = machine.oom_kills()
    with _started(launch, _environment(job, launch, journal, leads=printed is not None)) as process:
        for _ in _follow(process, (out, err), signals, is_python=str(job.settings.script).endswith(".py")):
            if out.spoke() | err.spoke():
                heartbeat.beat(_PHASE)
            if printed:
                printed.publish()
    name = Path(str(job.settings.script)).name
    who = name if os.environ["WORLD_SIZE"] == "1" else f"{name} (rank {os.environ['RANK']})"
    ending = Ending(who, process.returncode, signals[0] if signals else 0, out.tail(), err.tail(), oom_kills)
    outcome = explain_ending(ending)
    if printed:
        printed.finish()
        for folder in spare_artifacts(job.folders.output):
            journal.artifact(folder)
        if outcome.status != "failed" and any(job.folders.model.iterdir()):
            journal.artifact(job.folders.model, "model")
    return _with_own_message(outcome, launch.failure)


def _environment(job: Job, launch: Launch, journal: Journal, leads: bool) -> dict[str, str]:
    variables = {
        **os.environ,
        **launch.variables,
        **mlflow_variables(job, journal.path if leads else None),
        JOURNAL_VARIABLE: str(journal.path) if job.cluster.leads else None,
    }
    return {name: value for name, value in variables.items() if value is not None}


@contextlib.contextmanager
def _started(launch: Launch, environ: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    try:
        process = spawn(launch.command, cwd=launch.folder, env=environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise UserError(f"Cannot start {launch.command[0]}: {error.strerror}. Check the script's first line.") from None
    # Its input ends when this process does, even by SIGKILL. It then ends all that the script has started.
    guard = ["/bin/sh", "-c", f"read _; kill -s KILL -- -{process.pid} 2>/dev/null"]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True):
        yield process


def _follow(
    process: "subprocess.Popen[bytes]", streams: tuple[Stream, Stream], signals: list[int], is_python: bool
) -> Iterator[None]:
    """Yield again and again, until the script is over and its output has been passed on."""
    forwarded, exited = False, 0.0
    with selectors.DefaultSelector() as pipes:
        for pipe, stream in zip((process.stdout, process.stderr), streams, strict=True):
            assert pipe
            pipes.register(pipe, selectors.EVENT_READ, stream)
        while True:
            if signals and not forwarded:
                forwarded = True
                # A shell passes no signal on, while a Python program's data workers must outlive its last save.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    (os.kill if is_python else os.killpg)(process.pid, signals[0])
            over = process.poll() is not None
            ready = pipes.select(_POLL)
            for key, _ in ready:
                if data := os.read(key.fd, 1 << 16):
                    key.data.take(data)
                else:
                    pipes.unregister(key.fileobj)
            for stream in set(streams) - {key.data for key, _ in ready}:
                stream.flush()
            yield
            # The shell dies of the signal at once, while what it started is still saving.
            if over and not (forwarded and not is_python and pipes.get_map()):
                exited = exited or time.monotonic()
                if not ready or time.monotonic() - exited > _DRAIN_SECONDS:
                    break
    for stream in streams:
        stream.close()


def _with_own_message(outcome: Outcome, failure: Path) -> Outcome:
    if outcome.status != "failed" or not failure.is_file():
        return outcome
    first, _, rest = failure.read_text(errors="replace")[:8000].strip().partition("\n")
    details = "\n".join(filter(None, (rest, outcome.message, outcome.details)))
    return dataclasses.replace(outcome, message=first[:1000], details=details) if first else outcome
