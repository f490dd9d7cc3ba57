"""Find the user's code: a file, and the modules beside it that it imports."""

import ast
import importlib.machinery
from collections.abc import Iterator
from pathlib import Path

from wellcar.job.errors import UserError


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


def _modules(folder: Path, name: str) -> list[Path]:
    """What Python would import. Beside `model.py`, a folder named `model` is more likely a job's output."""
    module, package = folder / f"{name}.py", folder / name
    if not (package / "__init__.py").is_file():
        if module.is_file() or not package.is_dir():
            return [module]
        if (installed := importlib.machinery.PathFinder.find_spec(name)) and installed.origin:
            return []
    return list(package.rglob("*.py"))


def imported_names(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError):
        return  # Python reports it better, if the file is ever imported.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
