"""Make a model folder an MLflow model. Importing mlflow takes seconds that a stopping job lacks, so this does not."""

import json
import platform
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from wellcar.engine.task import Task
from wellcar.job.errors import UserError
from wellcar.model.description import MLMODEL
from wellcar.model.requirements import requirements

_TYPES = ("any", "string", "double", "float", "long", "integer", "boolean", "binary", "datetime")
_PACKAGE = Path(__file__).parents[1]


def write_mlflow_model(folder: Path, task: Task, task_code: Path) -> None:
    _write_code(folder / "code")
    pins, python = requirements(task.settings.task, task_code), platform.python_version()
    (folder / "requirements.txt").write_text("".join(f"{pin}\n" for pin in pins))
    _write_yaml(
        folder / "python_env.yaml",
        {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]},
    )
    # AzureML builds a deployment's environment from this one.
    _write_yaml(
        folder / "conda.yaml",
        {"name": "model", "channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": pins}]},
    )
    flavor = {
        "loader_module": "wellcar_loader",
        "code": "code",
        "python_version": python,
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
    }
    description: dict[str, Any] = {"flavors": {"python_function": flavor}}
    if signature := task.signature():
        description["signature"] = {"inputs": _schema(signature[0]), "outputs": _schema(signature[1])}
    _write_yaml(folder / MLMODEL, description)


def _write_code(folder: Path) -> None:
    """As one zip, because each file is a request of its own to a tracker or a cloud mount."""
    folder.mkdir(exist_ok=True)
    shutil.copyfile(Path(__file__).with_name("mlflow_loader.py"), folder / "wellcar_loader.py")
    with zipfile.ZipFile(folder / "wellcar.zip", "w") as archive:
        for file in sorted(_PACKAGE.rglob("*.py")):
            member = zipfile.ZipInfo(file.relative_to(_PACKAGE.parent).as_posix())
            archive.writestr(member, file.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)


def _schema(columns: Mapping[str, str]) -> str | None:
    if unknown := sorted(set(columns.values()) - set(_TYPES)):
        raise UserError(f"The task's signature() has the type {unknown[0]!r}. Use one of {', '.join(_TYPES)}.")
    specs = [{"type": kind, "name": name, "required": True} for name, kind in columns.items()]
    return json.dumps(specs) if specs else None


def _write_yaml(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(yaml.safe_dump(dict(content)))
