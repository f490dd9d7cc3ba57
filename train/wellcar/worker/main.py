"""The shell of a worker process: do what the supervisor assigns, and leave the result in the heartbeat."""

import contextlib
import dataclasses
import faulthandler
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from wellcar.base import console, secrets
from wellcar.base.heartbeat import Heartbeat
from wellcar.base.processes import die_with_pipe, import_quickly
from wellcar.job.job import Job
from wellcar.supervisor.outcome import explain


def main(descriptor: int, folder: Path) -> None:
    heartbeat = Heartbeat(folder / "heartbeat")
    stack = os.open(folder / "stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    # Until the loop has something to save, a stop simply ends this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(descriptor, False)
    pipe = os.fdopen(descriptor, "rb")
    entry, arguments, runs_script = pickle.load(pipe)
    threading.Thread(target=die_with_pipe, args=(pipe,), name="lifeline", daemon=True).start()
    if os.environ["RANK"] != "0":
        console.mute()
    secrets.remember_environment(os.environ)
    folders = [folder]
    if isinstance(job := arguments[0], Job):
        secrets.remember(job.values)
        folders += [job.folders.output, job.folders.model]
    if not runs_script:
        watching = threading.Thread(target=heartbeat.watch_for_spinning, args=(threading.get_ident(),), daemon=True)
        watching.start()
    module, _, name = entry.partition(":")
    try:
        # An optimizer's first step imports torch._dynamo, which is as large as torch itself.
        heavy = () if runs_script else ("torch._dynamo",)
        outcome = getattr(import_quickly(*heavy, module), name)(heartbeat, *arguments)
        if not runs_script and (dist := sys.modules["torch.distributed"]).is_initialized():
            dist.destroy_process_group()
    except BaseException as error:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler raises wherever it is when a data worker dies.
        outcome = explain(error, folders)
    heartbeat.leave(dataclasses.asdict(outcome))
    if outcome.code:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(outcome.code)  # Without waiting for threads, or for collectives that will never end.


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
