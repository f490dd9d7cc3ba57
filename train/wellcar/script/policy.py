"""In the supervisor: whether a script that crashes or hangs is started again."""

from pathlib import Path

from wellcar.job.job import Job
from wellcar.script.resume.plan import SAVED, Mailbox
from wellcar.script.resume.setup import mailbox_of
from wellcar.supervisor.monitor import Policy


def script_policy(job: Job, failure: Path) -> Policy:
    """Only if we can resume it, or `restarts` was given. `failure` is where it may leave a message."""
    mailbox, allowed = Mailbox(mailbox_of(job)), job.settings.wellcar_restarts > 0
    asked = "wellcar_restarts" in job.settings.model_fields_set

    def progress(_: int) -> int | None:
        if step := mailbox.read(SAVED):
            return int(step)
        return 0 if asked or mailbox.holders() else None

    return Policy(
        # Outside a trainer's loop, a script may have its reasons to wait.
        fails_on_stall=lambda: allowed and (asked or bool(mailbox.holders())),
        progress=progress,
        stale=[mailbox.folder, failure],
        foreign=True,
    )
