"""In the supervisor: settle how the script is started."""

import os
import shlex
import socket
from dataclasses import dataclass
from pathlib import Path

from wellcar.base import secrets
from wellcar.job.job import Job
from wellcar.journal.events import FILE_NAME
from wellcar.journal.writer import Journal
from wellcar.script.toolkit import ask_toolkit
from wellcar.settings.arguments import fill
from wellcar.settings.values import literal
from wellcar.staging.request import Request, failure_file
from wellcar.storage.location import check_writable
from wellcar.storage.s3 import is_s3
from wellcar.supervisor.monitor import SCRIPT
from wellcar.supervisor.ranks import Devices
from wellcar.supervisor.supervise import Program, signature

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    folder: Path
    variables: dict[str, str | None]
    """Changes to a worker's environment. None removes one."""
    failure: Path
    """Where a SageMaker script leaves a failure message of its own."""


def wants_ranks(request: Request) -> bool:
    """Unasked, a script runs once on each host: Lightning and others start their own processes."""
    return bool(request.settings.processes or (request.settings.hosts or 1) > 1 or request.platform.wants_ranks)


def script_program(request: Request, job: Job, devices: Devices, python: str) -> Program:
    """`python` is the script's. The workers that start it run this process's."""
    launch = _prepare_launch(request, job, python)
    return Program(
        entry="wellcar.script.run:run_script",
        arguments=[job, launch],
        signature=signature(job),
        processes=devices.processes,
        variables=devices.variables,
        policy=SCRIPT,
    )


def _prepare_launch(request: Request, job: Job, python: str) -> Launch:
    settings, folders = job.settings, job.folders
    check_writable("output_dir", folders.output)
    check_writable("model_dir", folders.model)
    if not is_s3(folders.checkpoints):
        check_writable("checkpoint_dir", Path(folders.checkpoints))
    file, root = Path(str(settings.script)), settings.source_dir and Path(settings.source_dir)
    code = root if root and file.is_relative_to(root) else file.parent
    entry = file.relative_to(code).as_posix()
    places = {name: channel.path for name, channel in job.channels.items()} | {
        "model_dir": folders.model,
        "output_dir": folders.output,
    }
    named = {name: str(path) for name, path in places.items()} | {"checkpoint_dir": folders.checkpoints}
    answer = ask_toolkit(request, job, entry, code, fill(settings.script_args or [], named))
    if job.cluster.is_main:
        _note_start(request, job, entry)
    imports = (Path(__file__).with_name("startup"), root, os.environ.get("PYTHONPATH"))
    variables: dict[str, str | None] = {
        **answer.variables,
        **_rank_variables(request, job),
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(str(path) for path in imports if path),
        "PYTHONFAULTHANDLER": "1",
    }
    program = f"./{entry}" if root == code else str(file)
    folder = _writable(root, job.scratch / "code") if root else Path.cwd()
    return Launch(
        [*_interpreter(file, python), program, *answer.flags],
        folder,
        variables,
        failure_file([], os.environ, folders.output),
    )


def _note_start(request: Request, job: Job, entry: str) -> None:
    values = {
        name: literal(value) if name in request.platform.values else value for name, value in request.passed.items()
    }
    words = {"script_args": shlex.join(job.settings.script_args)} if job.settings.script_args else {}
    Journal(job.folders.output / FILE_NAME).append(
        "params", values=secrets.redact({**values, "script": entry, **words})
    )
    (job.folders.output / "metrics.json").unlink(missing_ok=True)


def _rank_variables(request: Request, job: Job) -> dict[str, str | None]:
    cluster = job.cluster
    if cluster.local_rank is not None and not wants_ranks(request):
        return {}
    if not wants_ranks(request):
        return {name: os.environ.get(name) for name in _RANK_VARIABLES}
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


def _interpreter(file: Path, python: str) -> list[str]:
    """Archives and uploads lose the executable bit, so the first line is read here."""
    if file.suffix == ".py":
        return [python]
    with file.open("rb") as program:
        first = program.readline(256)
    if first.startswith(b"#!"):
        return first[2:].decode(errors="replace").split()
    return [] if file.suffix != ".sh" and os.access(file, os.X_OK) else ["/bin/sh"]


def _writable(root: Path, stand_in: Path) -> Path:
    """Scripts write logs into their working folder. A read-only project gets one of links to its files."""
    if os.access(root, os.W_OK):
        return root
    stand_in.mkdir()
    for entry in root.iterdir():
        (stand_in / entry.name).symlink_to(entry)
    return stand_in
