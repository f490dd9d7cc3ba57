"""Start processes that the terminal's Ctrl-C does not reach, and that die with their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1


def spawn(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Call it on the main thread: Linux ties the child to the thread that started it."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return subprocess.Popen(command, start_new_session=True, **options)


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """The process, and its data workers and whatever else it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in a driver or on a mount cannot be killed, and must not keep the job alive.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
