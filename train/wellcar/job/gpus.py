"""Ask about NVIDIA GPUs without CUDA, so that one that torch cannot use is still noticed."""

import subprocess
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path


def count_gpus(environ: Mapping[str, str], devices: Path = Path("/dev")) -> int:
    # A container can have nodes for GPUs that it may not open, and under WSL it has none. So the driver goes first.
    present = sum(line.startswith("GPU ") for line in _ask("-L")) or len(list(devices.glob("nvidia[0-9]*")))
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return present
    # CUDA reads the list up to the first entry that is not a device, such as -1.
    visible = takewhile(lambda name: name and name[0] != "-", environ["CUDA_VISIBLE_DEVICES"].split(","))
    return min(present, len([name for name in visible if name != "NoDevFiles"]))


def driver_version() -> str | None:
    return next(iter(_ask("--query-gpu=driver_version", "--format=csv,noheader")), None)


def _ask(*arguments: str) -> list[str]:
    try:
        answer = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.splitlines()
