"""Count NVIDIA GPUs without CUDA, so that one that torch cannot use is still noticed."""

import subprocess
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path


def count_gpus(environ: Mapping[str, str], devices: Path = Path("/dev")) -> int:
    present = len(list(devices.glob("nvidia[0-9]*")))
    if present or (devices / "dxg").exists():
        # A container can have nodes for GPUs that it may not open, and under WSL it has none.
        present = _listed() or present
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return present
    # CUDA reads the list up to the first entry that is not a device, such as -1.
    visible = takewhile(lambda name: name and name[0] != "-", environ["CUDA_VISIBLE_DEVICES"].split(","))
    return min(present, len([name for name in visible if name != "NoDevFiles"]))


def _listed() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())
