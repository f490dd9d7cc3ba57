"""Why a script ended, as far as its output says. Its exit code stays its own."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from wellcar.supervisor.outcome import (
    CAUSE_CHARACTERS,
    DETAIL_CHARACTERS,
    FRAME,
    LOST_PEER,
    Outcome,
    describe_signal,
    stopped_by,
    users_place,
)

_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
# A launcher's report of its child's failure, and what Python prints of errors that end nothing.
_NOT_THE_CAUSE = re.compile(r"ChildFailedError|CalledProcessError|KeyboardInterrupt")
_KILLED_RANK = re.compile(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)")  # torchrun names the first to end.
_HARMLESS_AFTER = ("Exception ignored", "Exception in thread")
# An exception's message may have several lines. These are none of them: torch's own log, or the next traceback.
_AFTER_A_MESSAGE = re.compile(r"$|\[?[EWI]\d{3,4} \d\d:|Traceback \(most recent")


@dataclass(frozen=True)
class Ending:
    who: str
    returncode: int
    stop: int
    """The signal that was passed on to it, if any."""
    stdout: Sequence[str]
    stderr: Sequence[str]
    oom_kills: int = 0
    """The count from before it started."""


def explain_ending(ending: Ending) -> Outcome:
    code = 128 - ending.returncode if ending.returncode < 0 else ending.returncode
    stderr = [_RANK_PREFIX.sub("", line) for line in ending.stderr]
    error = _last_error(stderr)
    if ending.stop and (code in (0, 128 + ending.stop) or (ending.returncode > 0 and not error)):
        return dataclasses.replace(stopped_by(ending.stop), code=code)
    if ending.stop and error and "elastic.multiprocessing.api.SignalException" in error[0]:
        return stopped_by(ending.stop)  # That is how torchrun says that it has passed the signal on.
    if not code:
        return Outcome()
    lines = stderr if any(map(str.strip, stderr)) else ending.stdout
    details = "\n".join(lines)[-DETAIL_CHARACTERS:]
    last = next((line.strip() for line in reversed(lines) if line.strip()), "")[:CAUSE_CHARACTERS]
    if ending.returncode < 0:
        message = describe_signal(ending.who, -ending.returncode, details, ending.oom_kills)
    elif killed := _KILLED_RANK.search(details):
        # The other ranks' errors are only its echoes.
        who = f"Local rank {killed[2]} of {ending.who}"
        return Outcome(code, describe_signal(who, int(killed[1]), details, ending.oom_kills), details, shown=True)
    elif error and code == 1:
        message = f"{error[0]}{error[1]}" + ("" if ending.who in error[1] else f" [{ending.who}]")
    else:
        message = f"{ending.who} exited with code {code}" + (f": {last}" if last else ", and printed nothing.")
        message += f" Before that: {error[0]}{error[1]}" if error and error[0] != last else ""
    echo = bool(error and LOST_PEER.search(error[0]))
    return Outcome(code, message, details, secondary=echo, shown=True)


def _last_error(lines: Sequence[str]) -> tuple[str, str] | None:
    """The exception of the last traceback that could have ended the script, and its place in the user's code."""
    starts = [index for index, line in enumerate(lines) if "Traceback (most recent call last):" in line]
    # A file that cannot be compiled has no traceback, and a very deep one has lost its first line.
    starts = starts or [index - 1 for index, line in enumerate(lines) if line.startswith('  File "')][:1]
    fallback = None
    for start in reversed(starts):
        end = next((index for index in range(start + 1, len(lines)) if lines[index][:1].strip()), None)
        if end is None or (start > 0 and lines[start - 1].startswith(_HARMLESS_AFTER)):
            continue
        if not re.match(r"[\w.<>]+(: |:?$)", lines[end]):
            continue
        following = itertools.takewhile(lambda line: not _AFTER_A_MESSAGE.match(line), lines[end + 1 : end + 8])
        said = " ".join(" ".join([lines[end], *following]).split())[:CAUSE_CHARACTERS]
        error = (
            said.partition(" Exception ignored")[0],
            users_place(FRAME.findall("\n".join(lines[start + 1 : end]))[::-1]),
        )
        if not _NOT_THE_CAUSE.search(lines[end]):
            return error
        fallback = fallback or (None if lines[end].startswith("KeyboardInterrupt") else error)
    return fallback
