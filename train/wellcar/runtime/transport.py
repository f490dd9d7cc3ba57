"""Say which network NCCL chose. Falling back to sockets is silent, and several times slower than EFA or InfiniBand."""

import os
import re
from pathlib import Path


def ask_nccl_to_log(file: Path) -> None:
    """Before NCCL starts. A user who has set its logging keeps it, and sees the choice there."""
    if "NCCL_DEBUG" not in os.environ:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(file))


def describe_transport(log: str) -> str:
    network = re.search(r"Using network (.+)", log)
    if not network:
        return "NCCL did not say which network it uses between hosts; see its own log (NCCL_DEBUG=INFO)."
    name = network[1].strip()
    if provider := re.search(r"Selected provider is (\w+)", log, re.IGNORECASE):
        name += f" ({provider[1]})"
    slow = " That is plain TCP: EFA or InfiniBand, if these hosts have it, is not in use." if name == "Socket" else ""
    return f"Between hosts, NCCL uses the network {name}.{slow}"
