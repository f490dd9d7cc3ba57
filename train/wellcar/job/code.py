"""The user's code: which files are the program, and how a task is kept with its model."""

import ast
import importlib.machinery
import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from wellcar.base import console, secrets
from wellcar.base.errors import UserError
from wellcar.base.text import skim
from wellcar.job.channel import Channel, on_disk
from wellcar.settings.job_file import SECTIONS
from wellcar.settings.schema import LaunchSettings

CODE = (".py", ".sh", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
CONFIGURATION = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".jinja", ".j2")
# A script runs in its project's folder, and these are what scripts write.
_FOR_TASKS = (".json", ".txt")
_LARGEST_TEXT = 1 << 20
NOT_CODE = {"__pycache__", "mlruns", "node_modules", "outputs", "wandb"}
SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
# These travel with a submitted project, but are no part of its fingerprint.
_BY_PRODUCTS = {*NOT_CODE, "logs", "user_logs", "azureml-logs", "lightning_logs"}
_SIGNS_OF_NO_CODE = (*SIGNS_OF_AN_ENVIRONMENT, "journal.jsonl", "model.pth", "hparams.yaml")
_ENTRY = "wellcar_task.py"
_ENTRY_TEXT = '''\
"""Loading this file puts the project's top folder on the import path. The task itself is further down."""

from pathlib import Path

from wellcar.tasks.catalogue import task_class

{name} = task_class(str(Path(__file__).parent / {task!r}))
'''


def local_modules(file: Path) -> list[Path]:
    """An imported package counts whole. Other files in the folder do not, so editing them changes no fingerprint."""
    found, pending = {file}, [file]
    while pending:
        for name in imported_names(pending.pop()):
            modules = _modules(file.parent, name)
            new = {module for module in modules if module.is_file() and name != "wellcar"} - found
            found |= new
            pending += new
    return sorted(found)


def may_declare(file: Path, task: str, setting: str, variables: bool = True) -> bool:
    """Whether the class `task` may have a setting of this name. Its code is not run, so doubt counts as yes.

    With `variables`, even a function's variable of that name is a doubt. Stopped jobs' fingerprints rest on that.
    """
    modules = local_modules(file)
    local = {Path(module.relative_to(file.parent).parts[0]).stem for module in modules}
    known = {*local, *sys.stdlib_module_names, "wellcar", "torch"}
    for module in modules:
        # The setting may also come from a class in an installed package.
        foreign, inherited = set(), {task, "Settings", "*"}
        tree = parse(module)
        ignored = set() if variables else set(_local_variables(tree))
        for node in ast.walk(tree):
            if _declared_name(node).lower() == setting and node not in ignored:
                return True
            if isinstance(node, ast.Import):
                tops = [(alias.asname, alias.name.partition(".")[0]) for alias in node.names]
                foreign |= {name or top for name, top in tops if top not in known}
            elif isinstance(node, ast.ImportFrom) and not node.level and str(node.module).split(".")[0] not in known:
                foreign |= {alias.asname or alias.name for alias in node.names}
            elif isinstance(node, ast.ClassDef):
                inherited.update(*map(_names_in, node.bases))
            elif isinstance(node, ast.Assign | ast.AnnAssign) and _names_in(node) & {task, "Settings"}:
                inherited |= _names_in(node)
        if foreign & inherited:
            return True
    return False


def _local_variables(node: ast.AST, in_function: bool = False) -> Iterator[ast.AST]:
    if isinstance(node, ast.Name) and in_function:
        yield node
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        in_function = not isinstance(node, ast.ClassDef)
    for child in ast.iter_child_nodes(node):
        yield from _local_variables(child, in_function)


def _declared_name(node: ast.AST) -> str:
    """A field is an assignment in a class, or a keyword or a string that is given to pydantic."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.keyword):
        return node.arg or ""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _modules(folder: Path, name: str) -> list[Path]:
    """What Python would import. Beside `model.py`, a folder named `model` is more likely a job's output."""
    module, package = folder / f"{name}.py", folder / name
    if not (package / "__init__.py").is_file():
        if module.is_file() or not package.is_dir():
            return [module]
        if (installed := importlib.machinery.PathFinder.find_spec(name)) and installed.origin:
            return []
    return list(package.rglob("*.py"))


def parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError):
        return ast.Module([], [])  # Python reports it better, if the file is ever imported.


def imported_names(file: Path) -> Iterator[str]:
    for node in ast.walk(parse(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def project_files(settings: LaunchSettings, channels: Mapping[str, Channel]) -> list[Path]:
    """Code and configuration, without what the job reads as data or writes, which may lie in the same folder."""
    root = Path(str(settings.source_dir))
    places = (settings.config, settings.output_dir, settings.model_dir, settings.checkpoint_dir)
    others = {Path(place).expanduser().resolve() for place in places if place}
    others |= {channel.path.resolve() for channel in on_disk(channels).values()}
    texts = CONFIGURATION if settings.script else CONFIGURATION + _FOR_TASKS
    try:
        return [
            file
            for file in files_under(root, others | {root.resolve()})
            if file.suffix in CODE
            or file.name == "requirements.txt"
            or (file.suffix in texts and configures_code(file))
        ]
    except OSError as error:
        raise UserError(f"Setting source_dir: cannot read {error.filename}: {error.strerror}.") from None


def keep_task(file: Path, name: str, settings: LaunchSettings, channels: Mapping[str, Channel], folder: Path) -> str:
    """Copy the class `name`'s `file` and its project into `folder`. Returns the file there that gives the class."""
    root = Path(settings.source_dir) if settings.source_dir else file.parent
    if settings.source_dir:
        _copy(project_files(settings, channels), root, folder)
    inside = file.is_relative_to(root)
    _copy(local_modules(file), root if inside else file.parent, folder)
    if file.parent == root or not inside:
        return file.name
    text = _ENTRY_TEXT.format(name=name, task=f"{file.relative_to(root).as_posix()}:{name}")
    (folder / _ENTRY).write_text(text, encoding="utf-8")
    return _ENTRY


def requirement_lines(file: Path, seen: frozenset[Path] = frozenset()) -> list[str]:
    """A requirements file's lines, with those of the files that it includes."""
    if file.resolve() in seen or not os.path.isfile(file):
        return []
    lines = [line.strip() for line in skim(file.read_bytes()).splitlines()]
    included = (match[1] for line in lines if (match := re.match(r"(?:-r|--requirement)[ =]*(\S+)", line)))
    return lines + [
        line for name in included for line in requirement_lines(file.parent / name, seen | {file.resolve()})
    ]


def files_under(folder: Path, passed: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or path.resolve() in passed:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and os.access(path, os.R_OK | os.X_OK) and not _is_by_product(path):
            yield from files_under(path, passed | {path.resolve()})


def configures_code(file: Path) -> bool:
    """A job file does not: raising `epochs` in it must not make another job."""
    if file.stat().st_size > _LARGEST_TEXT or secrets.is_secret(file.stem):
        return False
    keys = set(re.findall(r"(?m)^(\w+):", file.read_text(errors="replace")))
    return not ("settings" in keys and keys <= set(SECTIONS))


def _is_by_product(folder: Path) -> bool:
    # The pattern is a job's own subfolder of a checkpoint folder.
    named = folder.name in _BY_PRODUCTS or bool(re.fullmatch("[0-9a-f]{16}", folder.name))
    return (named or any((folder / sign).exists() for sign in _SIGNS_OF_NO_CODE)) and not any(folder.glob("*.py"))


def _copy(files: Iterable[Path], root: Path, folder: Path) -> None:
    for file in files:
        copy = folder / file.relative_to(root)
        if copy.resolve() == file.resolve():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix in CODE:
            shutil.copyfile(file, copy)
        else:
            text = file.read_bytes().decode(errors="surrogateescape")
            if (safe := _scrubbed(text)) != text:
                console.warn(f"The model's copy of {file.relative_to(root)} has {secrets.HIDDEN} in place of a secret.")
            copy.write_bytes(safe.encode(errors="surrogateescape"))


def _scrubbed(text: str) -> str:
    """A URL may hold a password, and a model gets passed around. But `eos_token=</s>` is no URL's `token=`."""
    cuts = [match.end() for match in re.finditer(r"\b\w+_token(?==)", text) if not secrets.is_secret(match[0])]
    return "".join(secrets.scrub(text[start:end]) for start, end in itertools.pairwise([0, *cuts, len(text)]))
