"""Data workers hand batches over through /dev/shm, which is 64 MB in Docker. Overfilling it is a bus error."""

import shutil
from pathlib import Path
from typing import Any

from wellcar.engine.nests import count_bytes
from wellcar.job import console

_SHARED = Path("/dev/shm")
# Later batches may be larger than the one that was measured.
_MARGIN = 1.5


def fitting_workers(wanted: int, batch: Any, processes: int, prefetch: int = 2) -> int:
    """How many of `wanted` workers have room, if their batches are like `batch`."""
    size = count_bytes(batch)
    if not size or not _SHARED.is_dir():
        return wanted
    free = shutil.disk_usage(_SHARED).free
    # Beside those that are prefetched, one batch is in use and one is on its way out.
    fit = max(0, (int(free / processes / (size * _MARGIN)) - 2) // prefetch)
    if fit < wanted:
        console.say(
            f"/dev/shm has {free >> 20} MB free and a batch takes {size / 2**20:.1f} MB, so data loads with {fit} "
            f"worker processes, not {wanted}. For more, raise it: docker run --shm-size 8g."
        )
    return min(wanted, fit)
