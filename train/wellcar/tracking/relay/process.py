"""A courier in a process of its own: clients block, print and hang at exit, and a process can be ended."""

import contextlib
import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from wellcar.base import secrets
from wellcar.base.processes import switch_off_telemetry
from wellcar.settings.schema import TrackingSettings
from wellcar.tracking.relay.courier import Courier
from wellcar.tracking.relay.plan import BUILT_IN, PARENT
from wellcar.tracking.relay.receipt import receipt_path

_BOOT = (
    "import sys; sys.argv[1] in sys.path or sys.path.insert(0, sys.argv[1]); "
    "from wellcar.tracking.relay.process import main; main()"
)
# One that dies at every start must not take the job's CPU for days.
_LIVES = 3


class CourierProcess:
    def __init__(
        self,
        name: str,
        journal: Path,
        options: Mapping[str, Any],
        settings: TrackingSettings,
        session: str,
        later: bool,
    ) -> None:
        self._name, self._built_in = name, name in (*BUILT_IN, PARENT)
        self._order = {
            "courier": {"name": name, "options": options, "session": session, "later": later},
            "journal": str(journal),
            "settings": settings.model_dump(mode="json", include=set(TrackingSettings.model_fields)),
            "parent": os.getpid(),
            "path": [] if self._built_in else list(map(str, sys.path)),
        }
        self._lives, self._changing = _LIVES, threading.Lock()
        self._start()

    def revive(self) -> None:
        """It was killed for memory, perhaps. Its receipt says where to go on."""
        with self._changing:
            if self._lives and not self.running():
                self._lives -= 1
                self._restart()

    def finish(self) -> None:
        with self._changing:
            self._lives = 0
            if not self.running():
                self._restart()
        self._write("finish")

    def running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        if self.running():
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)
        assert self._process.stdin
        self._process.stdin.close()

    def _restart(self) -> None:
        self.stop()
        with contextlib.suppress(OSError):
            self._start()

    def _start(self) -> None:
        name = self._name
        # -P keeps a `wandb` or `mlflow` folder in the working directory from standing in for the client.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, str(Path(__file__).parents[3]), name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if self._built_in else 2,
            stderr=subprocess.DEVNULL if self._built_in else 2,
            bufsize=0,
            start_new_session=True,
        )
        # By pipe, since settings can hold a password, and anyone can read a command line.
        self._write(json.dumps(self._order))

    def _write(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(line.encode() + b"\n")


def lock(output: Path, name: str, wait: float = 0) -> IO[str] | None:
    """Be the only courier to this tracker, or raise BlockingIOError. Some mounts have no locks, and give None."""
    path = receipt_path(output, name).with_suffix(".lock")
    try:
        path.parent.mkdir(exist_ok=True)
        file = path.open("a")
    except OSError:
        return None
    until = time.monotonic() + wait
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= until:
                file.close()
                raise
            time.sleep(0.1)
        except OSError:
            file.close()
            return None


def main() -> None:
    orders = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A client that asks for a login must not wait for an answer.
    order = json.loads(orders.readline())
    threading.Thread(target=_die_with, args=(order["parent"],), daemon=True).start()
    sys.path += [folder for folder in order["path"] if folder not in sys.path]
    switch_off_telemetry()
    secrets.remember_environment(os.environ)
    secrets.remember(order["settings"])
    settings = TrackingSettings.model_validate(order["settings"])
    courier = Courier(journal=Path(order["journal"]), settings=settings, **order["courier"])
    threading.Thread(target=_await_finish, args=(orders, courier), daemon=True).start()
    with lock(courier.output, courier.name, wait=math.inf) or contextlib.nullcontext():
        courier.run()
    sys.stdout.flush()
    os._exit(0)  # Clients' exit handlers can wait for good.


def _await_finish(orders: IO[str], courier: Courier) -> None:
    if orders.readline():
        courier.finishing.set()


def _die_with(parent: int) -> None:
    # The pipe's end would not tell: a data loader's forked workers hold it open too.
    while os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)
