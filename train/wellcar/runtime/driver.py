"""Check the NVIDIA driver against torch's CUDA, before torch loads and with it the driver's library."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from wellcar.job.errors import JobError

# The oldest driver for each major version of CUDA.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_DRIVER = Path("/proc/driver/nvidia/version")
_COMPAT = Path("/usr/local/cuda/compat")


def driver_environment(
    environ: Mapping[str, str], cuda: int | None, driver_file: Path = _DRIVER, compat: Path = _COMPAT
) -> dict[str, str]:
    """The variables that a process needs to use this machine's GPUs with major version `cuda`."""
    try:
        found = re.search(r"\s(\d{3,})\.\d+", driver_file.read_text())
    except OSError:
        found = None
    needed = _OLDEST_DRIVER.get(cuda or 0, 0)
    # On a driver that is new enough, the compatibility library itself fails, with error 803.
    if not found or int(found[1]) >= needed:
        return {}
    if not any(compat.glob("libcuda.so*")):
        raise JobError(
            f"The NVIDIA driver is {found[0].strip()}, but this torch is built for CUDA {cuda}, which needs "
            f"{needed} or later. Upgrade the driver, use an image built for an older CUDA, or set device to cpu."
        )
    paths = [path for path in environ.get("LD_LIBRARY_PATH", "").split(":") if path]
    return {} if str(compat) in paths else {"LD_LIBRARY_PATH": ":".join([str(compat), *paths])}


def torch_cuda() -> int | None:
    """The major version of CUDA that the installed torch is built for, read without importing it."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return None
    found = re.search(r"^cuda\b.*= *['\"](\d+)\.", Path(spec.origin).with_name("version.py").read_text(), re.MULTILINE)
    return int(found[1]) if found else None


def restart_with_usable_driver() -> None:
    """For a command that loads torch itself: the library path is read only as a process starts."""
    if any(_COMPAT.glob("libcuda.so*")) and (changes := driver_environment(os.environ, torch_cuda())):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **changes})
