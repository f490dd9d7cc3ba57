"""`wellcar check --prove_resume`: run a script for a few steps, resume it from the middle, and compare the weights."""

import dataclasses
import shutil
from collections.abc import Callable

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.base.heartbeat import Heartbeat
from wellcar.job.job import Folders, Job
from wellcar.script.launch import Launch
from wellcar.script.resume.plan import WEIGHTS, Mailbox
from wellcar.script.resume.setup import mailbox_of, plan_resuming
from wellcar.script.run import follow_script
from wellcar.supervisor.outcome import Outcome
from wellcar.supervisor.supervise import Program

_SAVE_AT, _COMPARE_AT = 3, 6


class _Ended(Exception):
    """The script failed, or the check was stopped."""


def in_scratch(job: Job) -> Job:
    folder = job.scratch / "proof"
    return dataclasses.replace(job, folders=Folders(folder / "output", folder / "model", str(folder / "checkpoints")))


def prove_resume(job: Job, program: Program, supervise: Callable[[Job, Program], Outcome]) -> str | Outcome:
    """What was shown, or how the script ended too soon. `job` is `in_scratch`."""
    program, mailbox = dataclasses.replace(program, entry=f"{__name__}:try_script"), Mailbox(mailbox_of(job))

    def run(purpose: str) -> list[str]:
        """The step that it resumed from, the step that it reached, and a digest of its weights there."""
        console.say(f"Running the script {purpose}.")
        for folder in (mailbox.folder, job.folders.model, job.folders.output):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        outcome = supervise(job, program)
        if outcome.code and not mailbox.has(WEIGHTS):
            raise _Ended(outcome)
        if not (found := mailbox.read(WEIGHTS)):
            raise UserError(
                "wellcar would not resume this job: the script trained with no trainer that it saves. Unless the log "
                "above has another reason, use Hugging Face's or Lightning's Trainer, or wellcar.resumable."
            )
        return found.split()

    try:
        _, last, undisturbed = run("for a few steps, with a checkpoint in the middle")
        first, _, resumed = run("again, from that checkpoint")
        if first == "0":
            raise UserError("The second run did not resume from the first one's checkpoint. The log above says why.")
        if resumed == undisturbed:
            return f"proven: resumed from step {first}, the weights at step {last} equal an undisturbed run's"
        if run("a third time, to see whether it repeats itself")[2] != resumed:
            return f"from step {first}, but not proven exact: two runs from the same checkpoint differ, as on most GPUs"
    except _Ended as ended:
        outcome: Outcome = ended.args[0]
        return outcome
    raise UserError(
        f"Resumed from step {first}, the script has other weights at step {last} than without a stop. It keeps state "
        "where wellcar cannot see it, such as in a global variable. Move that into its model, a callback or run.state."
    )


def try_script(heartbeat: Heartbeat, job: Job, launch: Launch) -> Outcome:
    """In a worker. The script's own trackers get no run."""
    plan = dataclasses.replace(plan_resuming(job), journal=None, local=None, proof=(_SAVE_AT, _COMPARE_AT))
    variables = {
        "WELLCAR_PROOF": "1",
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": f"sqlite:///{job.folders.output}/mlflow.db",
        **dict.fromkeys(("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")),
    }
    return follow_script(
        heartbeat, job, dataclasses.replace(launch, variables=launch.variables | variables), plan, None
    )
