"""Run a job in a container on this machine, through the Docker SDK."""

import codecs
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from wellcar.base.console import say
from wellcar.base.errors import UserError, require
from wellcar.submit.files import link_targets
from wellcar.submit.plan import Outcome, Plan
from wellcar.submit.sections import DockerSection, merged

_MOST_LINKS = 100


def request(plan: Plan[DockerSection]) -> dict[str, Any]:
    """The arguments for the Docker SDK's `containers.create`."""
    section = plan.section
    # Everything is mounted at its own path, so the paths that the job prints and records hold outside it too.
    read_only = {source: True for source in plan.inputs.values() if isinstance(source, Path)}
    for folder in [path for path in read_only if path.is_dir()]:
        targets = link_targets(folder)
        # A mount for each of very many files would be more than Docker takes.
        few = len(targets) <= _MOST_LINKS
        read_only |= {target if few or target.is_dir() else target.parent: True for target in targets}
    code_root = plan.code.root if plan.code else None
    if code_root:
        read_only[code_root] = False
    read_only |= dict.fromkeys(_output_folders(plan), False)
    folders = [f"--{name}={folder}" for name, folder in plan.folders.items()]
    container: dict[str, Any] = {
        "image": plan.image,
        "name": plan.name,
        "command": ["train", *folders, *plan.arguments({}, str(code_root))],
        "working_dir": str(Path.cwd()),
        "user": f"{os.getuid()}:{os.getgid()}",
        "group_add": [str(group) for group in sorted(os.getgroups())],
        "environment": section.env,
        "mounts": [
            {"Type": "bind", "Source": str(path), "Target": str(path), "ReadOnly": flag}
            for path, flag in sorted(read_only.items())
        ],
        # What the kernel gives /dev/shm outside a container. It is a limit, and takes no memory until it is used.
        "shm_size": psutil.virtual_memory().total // 2,
        "tty": plan.follow and sys.stdout.isatty(),
    }
    if _has_gpu() if section.gpus is None else section.gpus:
        container["device_requests"] = [{"Count": -1, "Capabilities": [["gpu"]]}]
    if section.time_limit:
        # Inside the container, the limit holds when nobody follows the job.
        container["entrypoint"] = ["timeout", "--foreground", "--preserve-status", str(section.time_limit), "wellcar"]
    return merged(container, section.request)


def run(plan: Plan[DockerSection]) -> Outcome:
    container = _create(plan)
    output = str(_output_folders(plan)[0])
    if not plan.follow:
        _start(container)
        say(f"Started {container.name}. Follow it with: docker logs --follow {container.name}")
        return Outcome(container.name, None, output)
    # Attached before the start, so that no line is missed.
    printer = threading.Thread(target=_print, args=(container.attach(stream=True, demux=True),), daemon=True)
    with _forwarding_signals(container):
        _start(container)
        printer.start()
        exit_code = int(container.wait()["StatusCode"])
    printer.join()
    with suppress(require("docker", "submit").errors.APIError):  # The request may have set auto_remove.
        container.remove()
    return Outcome(container.name, exit_code, output)


def _has_gpu() -> bool:
    # WSL reaches its GPUs through /dev/dxg, whoever made them.
    return Path("/dev/nvidiactl").exists() or (Path("/dev/dxg").exists() and shutil.which("nvidia-smi") is not None)


def _output_folders(plan: Plan[DockerSection]) -> list[Path]:
    """`output_dir` first. What a job writes anywhere else goes when its container does."""
    tracking = plan.decoded("tensorboard_dir", "wandb_dir", "mlflow_uri")
    places = [tracking.tensorboard_dir, tracking.wandb_dir]
    uri = tracking.mlflow_uri or plan.section.env.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith("sqlite:///"):
        places.append(os.path.dirname(uri.removeprefix("sqlite:///")) or ".")
    local = [Path(os.path.abspath(place)) for place in places if place and "://" not in place]
    return [*{"output_dir": Path.cwd() / "outputs", **plan.folders}.values(), *local]


def _create(plan: Plan[DockerSection]) -> Any:
    docker = require("docker", "submit")
    try:
        client = docker.from_env()
    except docker.errors.DockerException as error:
        raise UserError(f"No Docker engine answers. Start it, or set DOCKER_HOST. ({error})") from error
    arguments = request(plan)
    try:
        try:
            client.images.get(arguments["image"])
        except docker.errors.ImageNotFound:
            _pull(client, arguments["image"])
        for folder in _output_folders(plan):
            folder.mkdir(parents=True, exist_ok=True)
        return client.containers.create(**arguments)
    except docker.errors.APIError as error:
        raise UserError(f"Docker refused the job: {error.explanation}") from error
    except TypeError as error:
        raise UserError(f"docker.request takes the arguments of the Docker SDK's containers.create: {error}") from error
    except PermissionError as error:
        raise UserError(f"Cannot write to {error.filename}. Choose another folder with --output-dir.") from error


def _pull(client: Any, image: str) -> None:
    if "/" not in image:
        raise UserError(f"Docker has no image {image}. Build it with `make image`, or name one with --set image=NAME.")
    say(f"Pulling {image}")
    client.images.pull(image)


def _start(container: Any) -> None:
    refusal = require("docker", "submit").errors.APIError
    try:
        container.start()
    except refusal as error:
        container.remove()
        advice = " Install the NVIDIA Container Toolkit, or pass --set gpus=false." if "[[gpu]]" in str(error) else ""
        raise UserError(f"Docker could not start the job: {error.explanation}.{advice}") from error
    if container.attrs["Config"]["Tty"]:
        columns, lines = shutil.get_terminal_size()
        with suppress(refusal):  # It may have ended already.
            container.resize(lines, columns)


def _print(stream: Any) -> None:
    # A chunk can end inside a character.
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
    for chunks in stream:
        for chunk, decoder, out in zip(chunks, decoders, (sys.stdout, sys.stderr), strict=True):
            # Docker holds the job up if nobody reads, so go on when our own reader has gone.
            with suppress(OSError):
                print(decoder.decode(chunk or b""), end="", file=out, flush=True)


@contextmanager
def _forwarding_signals(container: Any) -> Iterator[None]:
    """The first SIGINT or SIGTERM asks the job to save and stop. A second kills it."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        if not received:
            say("Stopping the job and saving its work. Press Ctrl-C again to kill it.")
        # The container may have just ended.
        with suppress(require("docker", "submit").errors.APIError):
            container.kill("SIGKILL" if received else signal.Signals(number).name)
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
