"""A courier in a process of its own: clients block, print and hang at exit, and a process can be ended."""

import contextlib
import io
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from wellcar.base import console, secrets
from wellcar.base.locks import locked
from wellcar.base.processes import die_with_parent, switch_off_telemetry
from wellcar.settings.schema import TrackingSettings
from wellcar.tracking.relay.courier import Courier
from wellcar.tracking.relay.plan import BUILT_IN, PARENT
from wellcar.tracking.relay.receipt import append_log, receipt_path

_BOOT = (
    "import sys; sys.argv[1] in sys.path or sys.path.insert(0, sys.argv[1]); "
    "from wellcar.tracking.relay.process import main; main()"
)
# A courier that dies at every start is restarted only this often, or it would take the job's CPU for days.
_LIVES = 3


class CourierProcess:
    def __init__(self, courier: Courier) -> None:
        """The new process builds a courier with the same fields, and runs that."""
        self._name, self._output = courier.name, courier.output
        self._built_in = courier.name in (*BUILT_IN, PARENT)
        self._order: dict[str, Any] = {
            "courier": {field: getattr(courier, field) for field in ("name", "options", "session", "later")},
            "journal": str(courier.journal),
            "settings": courier.settings.model_dump(mode="json", include=set(TrackingSettings.model_fields)),
            "parent": os.getpid(),
            "path": [] if self._built_in else list(map(str, sys.path)),
        }
        # This process writes the courier's output to its log, so it must know the same secrets.
        secrets.remember_environment(os.environ)
        secrets.remember(self._order["settings"])
        self._lives, self._changing = _LIVES, threading.Lock()
        self._start()

    def revive(self) -> bool:
        """Restart a courier that has died, and return whether it had. The new one goes on from the receipt."""
        with self._changing:
            if not self._lives or self.running():
                return False
            self._lives -= 1
            self._restart()
            return True

    def finish(self) -> None:
        with self._changing:
            self._lives = 0
            if not self.running():
                self._restart()
        self._write("finish")

    def running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        code = self._process.poll()
        if code is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)
        self._copier.join(0.05)  # A process that the client started may hold the pipe open.
        if code:
            append_log(self._output, self._name, f"{time.ctime()}: the courier died with exit code {code}.\n")
        assert self._process.stdin
        self._process.stdin.close()

    def _restart(self) -> None:
        self.stop()
        with contextlib.suppress(OSError):
            self._start()

    def _start(self) -> None:
        # -P keeps a `wandb` or `mlflow` folder in the working directory from standing in for the client.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-X", "faulthandler", "-c", _BOOT, str(Path(__file__).parents[3]), self._name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        console.debug(f"Started the courier for {self._name} as process {self._process.pid}.")
        self._copier = threading.Thread(target=self._copy_output, args=(self._process.stdout,), daemon=True)
        self._copier.start()
        # The order goes by pipe, since settings can hold a password, and anyone can read a command line.
        self._write(json.dumps(self._order))

    def _copy_output(self, pipe: io.RawIOBase) -> None:
        """Copy whole lines, so that no secret is cut in two. A user's own tracker also prints to the job's log."""
        with io.TextIOWrapper(io.BufferedReader(pipe), errors="replace") as lines:
            for line in lines:
                append_log(self._output, self._name, line)
                if not self._built_in:
                    with contextlib.suppress(OSError):
                        os.write(2, secrets.scrub(line).encode())

    def _write(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(line.encode() + b"\n")


def lock(output: Path, name: str, wait: float = 0) -> contextlib.ExitStack:
    """Become the only courier to this tracker until the result is closed, or raise BlockingIOError."""
    path, held = receipt_path(output, name).with_suffix(".lock"), contextlib.ExitStack()
    try:
        path.parent.mkdir(exist_ok=True)
        held.enter_context(locked(path, wait=wait))
    except BlockingIOError:
        raise
    except OSError as error:  # A full disk is no reason to stop delivering.
        console.debug(f"Going on without a lock: {error}")
    return held


def main() -> None:
    orders = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A client that asks for a login must not wait for an answer.
    order = json.loads(orders.readline())
    threading.Thread(target=die_with_parent, args=(order["parent"],), daemon=True).start()
    sys.path += [folder for folder in order["path"] if folder not in sys.path]
    switch_off_telemetry()
    secrets.remember_environment(os.environ)
    secrets.remember(order["settings"])
    settings = TrackingSettings.model_validate(order["settings"])
    courier = Courier(journal=Path(order["journal"]), settings=settings, **order["courier"])
    threading.Thread(target=_await_finish, args=(orders, courier), daemon=True).start()
    with lock(courier.output, courier.name, wait=math.inf):
        courier.run()
    os._exit(0)  # Clients' exit handlers can wait for ever.


def _await_finish(orders: IO[str], courier: Courier) -> None:
    if orders.readline():
        courier.finishing.set()
