"""Messages for people. They go to stderr; stdout is for metric lines and results."""

import contextlib
import re
import sys
import time

from wellcar.job.secrets import scrub

_muted = False


def mute() -> None:
    """One rank speaks for the whole job."""
    global _muted
    _muted = True


def safe(text: str) -> str:
    """Hide secrets, and defuse users' text that a platform would scrape as a metric line."""
    return re.sub(r"#(?=#)", "# ", scrub(text))


def say(message: str, any_rank: bool = False) -> None:
    if any_rank or not _muted:
        write(message if sys.stderr.isatty() else f"{time.strftime('%H:%M:%S')} {message}")


def warn(message: str) -> None:
    say(f"Warning: {message}")


def write(text: str) -> None:
    """Write from any rank, without a time."""
    # A reader that has gone away, such as `head`, is no reason to lose a job.
    with contextlib.suppress(OSError):
        sys.stderr.write(safe(text) + "\n")
        sys.stderr.flush()
