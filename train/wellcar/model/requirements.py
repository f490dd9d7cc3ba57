"""The packages that a saved model needs, at the versions that trained it."""

import re
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from wellcar.job.code import imported_names, requirement_lines

# What loading and reading inputs use. The rest of wellcar's dependencies serve training alone.
_ALWAYS = ("mlflow", "chardet", "numpy", "pandas", "pyarrow", "pydantic", "pyyaml", "torch")
_OF_TASK = {"image": ("pillow", "timm"), "text": ("transformers",), "lm": ("jinja2", "peft", "transformers")}
_DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit-learn", "yaml": "pyyaml"}


def requirements(task: str, code: Path) -> list[str]:
    """`code` is the folder with a user's task. Whatever that imports, or lists as a requirement, is required too."""
    names = [*_ALWAYS, *_OF_TASK.get(task, ()), *_distributions(_outside_imports(code)), *_listed(code)]
    # PyPI has no versions such as 2.14.1+cpu.
    pins = {name.replace("_", "-").lower(): version.partition("+")[0] for name in names if (version := _version(name))}
    return [f"{name}=={version}" for name, version in pins.items()]


def _outside_imports(code: Path) -> list[str]:
    imported = {name for file in code.rglob("*.py") for name in imported_names(file)}
    # Only the top: a project's models/timm.py does not stand in for the timm that it imports.
    local = {path.stem for path in code.glob("*") if path.is_dir() or path.suffix == ".py"}
    return sorted(imported - local - sys.stdlib_module_names - {"wellcar"})


def _listed(code: Path) -> list[str]:
    """A package may be needed though the task never imports it, as sentencepiece is by some tokenizers."""
    lines = requirement_lines(code / "requirements.txt")
    names = (match[1] for line in lines if (match := re.match(r"(\w[\w.-]*)\s*($|[\[<>=!~;@#])", line)))
    return [name for name in names if name.lower() != "wellcar"]


def _distributions(modules: Iterable[str]) -> list[str]:
    names = [_DISTRIBUTIONS.get(module, module) for module in modules]
    if all(map(_version, names)):
        return names
    owners = metadata.packages_distributions()  # It reads every installed package's file list, so it comes last.
    return [owner for name in names for owner in ([name] if _version(name) else owners.get(name, []))]


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
