"""What a worker asks of the allocator and the scheduler. Only for processes of our own, never a user's program."""

import contextlib
import ctypes
import os
import platform

# mallopt's numbers for M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. The second value is the most that glibc takes.
_LIMITS = {-1: 256 << 20, -3: 32 << 20}


def keep_freed_memory() -> None:
    """A step frees its tensors, and the next needs the same again.

    By default glibc unmaps them, and each page then costs a fault. What it keeps was in use a moment ago, so the peak
    hardly moves.
    """
    tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned and "threshold" not in os.environ.get("GLIBC_TUNABLES", ""):
        for option, value in _LIMITS.items():
            ctypes.CDLL(None).mallopt(option, value)


def wake_gently() -> None:
    """This thread, and those that it starts, take no core from another as they wake.

    Where the ranks use every core, gloo's threads otherwise push each other aside, and a collective that takes a
    fraction of a millisecond takes a whole time slice.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has this, and a sandbox may forbid it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
