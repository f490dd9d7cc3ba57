"""In the supervisor: whether a script that crashes or hangs is started again."""

from pathlib import Path

from wellcar.job.job import Job
from wellcar.script.resume.plan import FINISHED, SAVED, TRAINING, Mailbox
from wellcar.script.resume.setup import mailbox_of
from wellcar.supervisor.monitor import Policy
from wellcar.supervisor.outcome import Outcome

# Higher ones say that a signal has killed it.
_LAST_OWN_CODE = 128


def script_policy(job: Job, failure: Path) -> Policy:
    """Only if we can resume it, or `restarts` was given. `failure` is where it may leave a message."""
    mailbox, allowed = Mailbox(mailbox_of(job)), job.settings.wellcar_restarts > 0
    asked = "wellcar_restarts" in job.settings.model_fields_set

    def progress(_: int) -> tuple[int, ...] | None:
        training, step = (mailbox.read(name) for name in (TRAINING, SAVED))
        if step or mailbox.holders():
            return int(training or 0), int(step or 0)
        return () if asked else None

    def is_final(outcome: Outcome) -> bool:
        """What follows a training, such as publishing the model, is not repeated for an exit of the script's own."""
        return not asked and bool(mailbox.read(FINISHED)) and not outcome.hung and outcome.code <= _LAST_OWN_CODE

    return Policy(
        # Outside a trainer's loop, a script may have its reasons to wait.
        fails_on_stall=lambda: allowed and (asked or bool(mailbox.holders())),
        progress=progress,
        is_final=is_final,
        stale=[mailbox.folder, failure],
        foreign=True,
    )
