"""NCCL's own log. It names the network that NCCL chose, and often the only cause that a failed collective has."""

import contextlib
import dataclasses
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from wellcar.base import console
from wellcar.supervisor.outcome import LOST_PEER, Outcome

FILE_VARIABLE = "NCCL_DEBUG_FILE"
_MOST_WARNINGS = 20


def environment(environ: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """A file for each process. A user who has set NCCL's logging keeps it as it is."""
    if "NCCL_DEBUG" in environ:
        return {}
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", FILE_VARIABLE: str(scratch / "nccl-%p.log")}


def read(pattern: str, pid: int) -> str:
    """`pattern` is the value of NCCL_DEBUG_FILE."""
    path = Path(pattern.replace("%p", str(pid)).replace("%h", socket.gethostname().partition(".")[0]))
    with contextlib.suppress(OSError):
        if path.is_file():
            return path.read_text(errors="replace")
    return ""


def with_warnings(outcome: Outcome, logs: Iterable[str]) -> Outcome:
    """A failure, with what NCCL warned of. The first line has it only if a collective may be the cause."""
    found = list(dict.fromkeys(line.strip() for log in logs for line in log.splitlines() if "NCCL WARN" in line))
    if outcome.status != "failed" or not found:
        return outcome
    shown = [console.safe(line)[:500] for line in found[-_MOST_WARNINGS:]]
    message = outcome.message
    if outcome.hung or outcome.secondary or LOST_PEER.search(message):
        message += f" NCCL warned: {shown[-1].partition('NCCL WARN')[2].strip()[:200]}"
    return dataclasses.replace(outcome, message=message, details="\n".join([outcome.details, "NCCL's log:", *shown]))


def describe_transport(log: str) -> str:
    """Falling back to sockets is silent, and several times slower than EFA or InfiniBand."""
    network = re.search(r"Using network (.+)", log)
    if not network:
        return "NCCL did not say which network it uses between hosts; see its own log (NCCL_DEBUG=INFO)."
    name = network[1].strip()
    if provider := re.search(r"Selected provider is (\w+)", log, re.IGNORECASE):
        name += f" ({provider[1]})"
    slow = " That is plain TCP: EFA or InfiniBand, if these hosts have it, is not in use." if name == "Socket" else ""
    return f"Between hosts, NCCL uses the network {name}.{slow}"
