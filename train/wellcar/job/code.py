"""Find the user's code: a file, and the modules beside it that it imports."""

import ast
import importlib.machinery
import sys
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


def may_declare(file: Path, task: str, setting: str) -> bool:
    """Whether the class `task` may have a setting of this name. Its code is not run, so doubt counts as yes."""
    modules = local_modules(file)
    local = {Path(module.relative_to(file.parent).parts[0]).stem for module in modules}
    known = {*local, *sys.stdlib_module_names, "wellcar", "torch"}
    for module in modules:
        # The setting may also come from a class in an installed package.
        foreign, inherited = set(), {task, "Settings", "*"}
        for node in ast.walk(_parse(module)):
            if _declared_name(node).lower() == setting:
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


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError):
        return ast.Module([], [])  # Python reports it better, if the file is ever imported.


def imported_names(file: Path) -> Iterator[str]:
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
