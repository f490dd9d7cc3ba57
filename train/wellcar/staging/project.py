"""A user's project on this host: unpack it, find its program, and install its requirements.

The requirements go into a virtual environment that lies over this one. pip sees what is installed beneath, so it
fetches only what is missing, and it writes nothing there.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from wellcar.base import console, secrets
from wellcar.base.errors import UserError
from wellcar.base.locks import locked
from wellcar.base.processes import kill_group, spawn
from wellcar.job.channel import Channel, is_marker
from wellcar.job.code import requirement_lines
from wellcar.job.job import Job
from wellcar.storage.archive import is_archive, unpack

_MOST_LISTED = 8
_KEEP_TORCH = "The installed torch is replaced only if requirements.txt names torch itself."


def open_project(path: Path, place: Path) -> Path:
    """The project's top folder. An archive, or a channel that holds nothing else, is unpacked into `place`."""
    if not os.path.exists(path):
        raise UserError(f"Setting source_dir: {path} does not exist. Give a folder, an archive or a channel's name.")
    try:
        entries = _entries(path) if path.is_dir() else [path]
    except OSError as error:
        raise UserError(f"Setting source_dir: cannot read {path}: {error.strerror}.") from None
    if len(entries) == 1 and is_archive(entries[0]):
        return unpack(entries[0], place)
    if not path.is_dir():
        raise UserError(f"Setting source_dir: {path} is neither a folder nor a .tar.gz or .zip. Give its folder.")
    return path


def find_program(setting: str, given: str, root: Path | None, config: str | None) -> tuple[Path, Path | None]:
    """The file that `given` names, and the top folder of its project."""
    path = Path(os.path.abspath(Path(given).expanduser()))
    if root is None:
        if not path.is_file():
            raise UserError(f"Setting {setting}: there is no file {path}. In a container, mount it or set source_dir.")
        return path, None
    if path.is_relative_to(root) and path.is_file() and not (root / given).is_file():
        return path, root
    # A job file has made the path absolute, against its own folder.
    bases = [root, *([Path(config).expanduser().absolute().parent] if config else [])]
    names = (
        [Path(given)]
        if not Path(given).is_absolute()
        else [path.relative_to(base) for base in bases if path.is_relative_to(base)]
    )
    for top in _tops(root):
        for name in names:
            if (file := Path(os.path.abspath(top / name))).is_file() and file.is_relative_to(top):
                return file, top
    if path.is_file():
        return path, root
    programs = [str(file.relative_to(root)) for file in Channel("", root).files() if file.suffix in (".py", ".sh")]
    raise UserError(
        f"Setting {setting}: there is no {names[0] if names else given} in source_dir. "
        f"It has: {', '.join(programs[:_MOST_LISTED]) or 'no program'}{', ...' * (len(programs) > _MOST_LISTED)}."
    )


def _tops(root: Path) -> Iterator[Path]:
    """People pack a project's folder as often as its contents."""
    yield root
    if len(entries := _entries(root)) == 1 and entries[0].is_dir():
        yield entries[0]


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not is_marker(entry.name)]


@contextlib.contextmanager
def installed_requirements(job: Job) -> Iterator[str]:
    """The interpreter for the job's workers."""
    root = Path(job.settings.source_dir or job.scratch)
    wanted = ["--requirement", "requirements.txt"] if (root / "requirements.txt").is_file() else []
    wanted += ["."] if job.installs_package and (root / "setup.py").is_file() else []
    if not wanted:
        yield sys.executable
        return
    with _folder(job) as folder:
        python = folder / "venv" / "bin" / "python"
        with locked(folder / "installing"):
            if not (folder / "installed").exists():
                # Whichever rank gets here first speaks for its host.
                say = console.say if job.cluster.is_main else console.write
                say("Installing the project's requirements.")
                _create(folder / "venv")
                say(_install(python, wanted, root, folder))
                _adopt_commands(python)
                (folder / "installed").touch()
        yield str(python)


@contextlib.contextmanager
def _folder(job: Job) -> Iterator[Path]:
    """Where a launcher has started one wellcar for each rank, those of a host share it, and the last removes it."""
    if job.cluster.local_size == 1:
        yield Path(tempfile.mkdtemp(prefix="overlay-", dir=job.scratch))
        return
    key = hashlib.sha256(f"{job.identity.fingerprint} {job.cluster.port} {sys.prefix}".encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"wellcar-overlay-{os.getuid()}-{key}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Remove it, or set TMPDIR.")
    try:
        with locked(folder / "users", shared=True):
            yield folder
    finally:
        with contextlib.suppress(BlockingIOError, FileNotFoundError), locked(folder / "users", wait=0):
            shutil.rmtree(folder, ignore_errors=True)


def _create(folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    beneath = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # Named to come last, after the paths of editable installs in the overlay itself.
    (packages / "~beneath.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in beneath))
    if (settings := Path(sys.prefix, "pip.conf")).is_file():
        shutil.copyfile(settings, folder / "pip.conf")


def _install(python: Path, wanted: list[str], root: Path, folder: Path) -> str:
    """Returns what pip installed, in its words."""
    lines = requirement_lines(root / "requirements.txt")
    # pip hides a URL's password in most of what it prints, but not in a line that it cannot read.
    for password in re.findall(r"://[^/\s:@]*:([^\s@]+)@", "\n".join([*lines, *os.environ.values()])):
        secrets.remember({"password": password})
    for variable in re.findall(r"://\S*\$\{(\w+)\}\S*@", "\n".join(lines)):
        secrets.remember({"password": os.environ.get(variable, "")})
    command = [str(python), "-P", "-m", "pip", "install", "--no-input", "--no-user", "--disable-pip-version-check"]
    command += ["--progress-bar=off", "--no-warn-script-location", *wanted]
    if not any(re.match(r"torch\s*($|[\[<>=!~;@#])|\S*\btorch-\d\S*\.whl", line, re.IGNORECASE) for line in lines):
        (folder / "torch.txt").write_text(f"torch=={metadata.version('torch')}\n")
        command += ["--constraint", str(folder / "torch.txt")]
    process = spawn(command, cwd=root, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    try:
        log = process.communicate()[0].decode(errors="replace")
    finally:
        kill_group(process)
    said = [line for line in log.splitlines() if not line.startswith("Requirement already satisfied")]
    if process.returncode:
        errors = [line.partition(": ")[2] for line in said if line.lower().startswith("error: ")] or said[-1:]
        advice = _KEEP_TORCH if "(constraint) torch==" in log else "Check the file, and pip's index or PIP_FIND_LINKS."
        cause = " ".join(errors[:1]).rstrip(".")[:500]
        raise UserError(
            f"pip could not install the project's requirements: {cause}. {advice}\n" + "\n".join(said[-40:])
        )
    installed = next((line for line in said if line.startswith("Successfully installed")), "")
    if re.search(r" torch-\d", installed):
        console.warn("requirements.txt has replaced torch. Its CUDA may not suit the driver, nor torchvision suit it.")
    return installed or "They were all there."


def _adopt_commands(python: Path) -> None:
    """A command from beneath, such as `torchrun` or `pip`, names the interpreter there, and would miss the overlay."""
    for name in metadata.entry_points(group="console_scripts").names:
        beneath, own = Path(sysconfig.get_path("scripts"), name), python.with_name(name)
        if beneath.is_file() and not os.path.lexists(own):
            with beneath.open("rb") as file:
                head = file.read(512)
            if head.startswith(b"#!") and b"python" in head:
                own.write_text(f'#!/bin/sh\nexec {shlex.join([str(python), str(beneath)])} "$@"\n')
                own.chmod(0o755)
