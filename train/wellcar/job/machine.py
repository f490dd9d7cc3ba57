"""What this process may use. In a container that is the cgroup's share, not the host's hardware."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def cpu_count() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _words("cpu.max") or _words("cpu/cpu.cfs_quota_us") + _words("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0].isdecimal():
        return max(1, min(count, math.ceil(int(quota[0]) / int(quota[1]))))
    return count


def memory_limit() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _words("memory.max") or _words("memory/memory.limit_in_bytes")
    return min(physical, int(limit[0])) if limit and limit[0].isdecimal() else physical


def oom_kills() -> int:
    """How many processes of this cgroup the kernel has killed for memory."""
    words = _words("memory.events") or _words("memory/memory.oom_control")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


def _words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
