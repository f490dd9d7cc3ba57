"""In the supervisor: settle how the script or the command is started, and with which variables."""

import os
import shlex
import socket
from dataclasses import dataclass
from pathlib import Path

from wellcar.base import console, secrets
from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.journal.writer import Journal
from wellcar.script.command import search_path, start_words
from wellcar.script.policy import script_policy
from wellcar.script.toolkit import ask_toolkit
from wellcar.settings.arguments import fill
from wellcar.settings.values import literal
from wellcar.staging.request import Request, failure_file
from wellcar.storage.location import check_writable
from wellcar.storage.s3 import is_s3
from wellcar.supervisor.ranks import Devices
from wellcar.supervisor.supervise import Program, signature

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Launch:
    name: str
    """What messages call the script."""
    command: list[str]
    folder: Path
    variables: dict[str, str | None]
    """Changes to a worker's environment. None removes one."""
    failure: Path
    """Where a SageMaker script leaves a failure message of its own."""


def script_program(request: Request, job: Job, devices: Devices, python: str) -> Program:
    """`python` is the script's. The workers that start it run this process's."""
    launch = _prepare_launch(request, job, python)
    return Program(
        entry="wellcar.script.run:run_script",
        arguments=[job, launch],
        signature=signature(job),
        processes=devices.processes,
        variables=devices.variables,
        policy=script_policy(job, launch.failure),
    )


def _prepare_launch(request: Request, job: Job, python: str) -> Launch:
    settings, folders = job.settings, job.folders
    check_writable("output_dir", folders.output)
    check_writable("model_dir", folders.model)
    if not is_s3(folders.checkpoints):
        check_writable("checkpoint_dir", Path(folders.checkpoints))
    assert job.program
    root = Path(settings.source_dir) if settings.source_dir else None
    places = {name: channel.path for name, channel in job.channels.items()} | {
        "model_dir": folders.model,
        "output_dir": folders.output,
    }
    named = {name: str(path) for name, path in places.items()} | {"checkpoint_dir": folders.checkpoints}
    code, entry, words = program_words(job)
    folder = _writable(root, job.scratch / "code") if root else job.program.named.folders[0]
    command = start_words(job, fill(words, named) if settings.wellcar_command else words, folder, python)
    answer = ask_toolkit(request, job, entry, code, fill(settings.script_args or [], named))
    if job.cluster.is_main:
        _note_start(request, job, entry)
    imports = (Path(__file__).with_name("startup"), root, os.environ.get("PYTHONPATH"))
    variables: dict[str, str | None] = {
        **answer.variables,
        **_rank_variables(request, job),
        "PATH": search_path(job, python),
        "PYTHONPATH": os.pathsep.join(str(path) for path in imports if path),
        "PYTHONFAULTHANDLER": "1",
    }
    return Launch(
        name=os.path.basename(entry),
        command=[*command, *answer.flags],
        folder=folder,
        variables=variables,
        failure=failure_file([], os.environ, folders.output),
    )


def program_words(job: Job) -> tuple[Path, str, list[str]]:
    """The folder of the job's code, the program's name in it, and the words that name the program."""
    assert job.program
    settings = job.settings
    if settings.wellcar_command:
        return job.program.named.folders[0], str(settings.script), settings.wellcar_command
    file = Path(str(settings.script))
    if settings.source_dir and file.is_relative_to(settings.source_dir):
        entry = file.relative_to(settings.source_dir).as_posix()
        return Path(settings.source_dir), entry, [f"./{entry}"]
    return file.parent, file.name, [str(file)]


def kept_flags(request: Request) -> str:
    notes = {"config": " (as a job file)"}
    return ", ".join(f"--{name}{notes.get(name, '')}" for name in request.kept)


def _note_start(request: Request, job: Job, entry: str) -> None:
    settings = job.settings
    if request.kept:
        where = "in the command" if settings.wellcar_command else "after --, or in script_args"
        console.say(
            f"wellcar kept {kept_flags(request)}. To give {os.path.basename(entry)} such a flag, put it {where}."
        )
    if settings.wellcar_command and request.passed:
        console.say(f"Added to the command's words: {', '.join(f'--{name}' for name in sorted(request.passed))}.")
    values = {
        name: literal(value) if name in request.platform.values else value for name, value in request.passed.items()
    }
    lists = {"command": settings.wellcar_command, "script_args": [*request.flags.typed, *(settings.script_args or [])]}
    # Once they are quoted, secrets can no longer be found by their text.
    words = {name: shlex.join(secrets.redact(words)) for name, words in lists.items() if words}
    Journal(job.folders.output / FILE_NAME).append(
        "params", values=secrets.redact({**values, "script": entry, **words})
    )
    (job.folders.output / "metrics.json").unlink(missing_ok=True)


def _rank_variables(request: Request, job: Job) -> dict[str, str | None]:
    cluster = job.cluster
    if not request.wants_ranks:
        return _host_variables(request, job)
    # Lightning and others start no processes of their own when they find TORCHELASTIC_RUN_ID.
    variables: dict[str, str | None] = {
        "TORCHELASTIC_RUN_ID": job.identity.fingerprint,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "GROUP_RANK": str(cluster.index // cluster.local_size),
        "GROUP_WORLD_SIZE": str(cluster.size // cluster.local_size),
    }
    if cluster.size == 1 and not job.settings.master_port:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            variables["MASTER_PORT"] = str(probe.getsockname()[1])
    return variables


def _host_variables(request: Request, job: Job) -> dict[str, str | None]:
    """For a program that wellcar starts once. As in AWS's PyTorch image, several hosts are told where to meet."""
    cluster = job.cluster
    unasked = _RANK_VARIABLES if cluster.size > 1 else (*_RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT")
    variables = {name: os.environ.get(name) for name in unasked} if cluster.local_rank is None else {}
    if cluster.size > 1 and request.has_launcher:
        # torchrun takes the defaults of its flags from these.
        hosts = {"NNODES": cluster.size, "NODE_RANK": cluster.index}
        meeting = {"MASTER_ADDR": cluster.address, "MASTER_PORT": cluster.port}
        variables |= {
            f"PET_{name}": os.environ.get(f"PET_{name}", str(value)) for name, value in (hosts | meeting).items()
        }
    return variables


def _writable(root: Path, stand_in: Path) -> Path:
    """Scripts write logs into their working folder. A read-only project gets one of links to its files."""
    if os.access(root, os.W_OK):
        return root
    stand_in.mkdir()
    for entry in root.iterdir():
        (stand_in / entry.name).symlink_to(entry)
    return stand_in
