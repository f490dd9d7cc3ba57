"""Sample this host's use of CPU, memory and GPUs, for the processes of one job."""

import contextlib
import os
import shutil
import subprocess
import time

import psutil

from wellcar.base.machine import cpu_count

PREFIX = "system/"
_QUERY = ["--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits"]


class Sampler:
    def __init__(self) -> None:
        self._root = psutil.Process()
        self._spent = {self._root.pid: sum(self._root.cpu_times()[:2])}
        self._when = time.monotonic()

    def sample(self, gpus: bool = True) -> dict[str, float]:
        """CPU use is since the last sample, as a share of the cores that the job may use."""
        spent, memory = {}, 0
        for process in (self._root, *self._descendants()):
            with contextlib.suppress(psutil.Error), process.oneshot():
                spent[process.pid] = sum(process.cpu_times()[:2])
                memory += process.memory_info().rss
        now = time.monotonic()
        busy = sum(max(0.0, seconds - self._spent.get(pid, 0.0)) for pid, seconds in spent.items())
        share = busy / max(now - self._when, 1e-3) / cpu_count()
        self._spent, self._when = spent, now
        values = {"cpu_percent": min(100.0, 100 * share), "memory_mb": memory / 2**20, **(_gpus() if gpus else {})}
        return {PREFIX + name: round(value, 1) for name, value in values.items()}

    def _descendants(self) -> list[psutil.Process]:
        try:
            return self._root.children(recursive=True)
        except psutil.Error:
            return []


def _is_ours(index: str, uuid: str) -> bool:
    """nvidia-smi lists the whole host's GPUs. CUDA takes their numbers, or the starts of their ids."""
    visible = [word.strip() for word in os.environ.get("CUDA_VISIBLE_DEVICES", index).split(",")]
    return any(word == index or (word.startswith("GPU-") and uuid.startswith(word)) for word in visible)


def _gpus() -> dict[str, float]:
    """The mean load and the fullest memory: two names however many GPUs there are, since AzureML allows 50."""
    if not (program := shutil.which("nvidia-smi")) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return {}
    try:
        lines = subprocess.run([program, *_QUERY], capture_output=True, text=True, timeout=5).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = [[cell.strip() for cell in line.split(",")] for line in lines if line.count(",") == 3]
    rows = [row for row in rows if _is_ours(*row[:2])] or rows
    # A partitioned GPU answers [N/A].
    load, memory = ([float(row[column]) for row in rows if row[column].isdecimal()] for column in (2, 3))
    return ({"gpu_percent": sum(load) / len(load)} if load else {}) | ({"gpu_memory_mb": max(memory)} if memory else {})
