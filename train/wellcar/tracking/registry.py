"""Put a model folder in an MLflow run and in the model registry."""

import hashlib
import time
from pathlib import Path
from typing import Any

from wellcar.tracking.azureml_limits import is_conflict

MODEL_TAG = "wellcar.model"
_DIGEST_TAG = "wellcar.weights"


class NoRegistryError(Exception):
    """The server tracks runs, but has no model registry."""


def register_model(client: Any, run_id: str, folder: Path, name: str) -> str:
    """Upload `folder` to the run, and return its version of `name`. The same run and weights never make two.

    `client` is an `MlflowClient`. Nothing has been uploaded if this raises NoRegistryError.
    """
    from mlflow.exceptions import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code in ("ENDPOINT_NOT_FOUND", "FEATURE_DISABLED", "NOT_IMPLEMENTED") or _unsupported(error):
            raise NoRegistryError(str(error)) from error
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    weights = _digest(folder)
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    for version in versions:
        if version.name == name and version.tags.get(_DIGEST_TAG) == weights:
            return str(version.version)
    # A run that went on for more epochs must not change what its earlier version holds.
    place = f"model-{weights[:8]}" if any(item.tags.get(_DIGEST_TAG) != weights for item in versions) else "model"
    try:
        client.log_artifacts(run_id, str(folder), place)
    except Exception as error:
        if not is_conflict(error):
            raise
        client.log_artifacts(run_id, str(folder), place := f"model-{weights[:8]}-{int(time.time())}")
    # Unlike `mlflow.register_model`, this needs no logged-models API, which AzureML and older servers lack.
    source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
    made = client.create_model_version(name, source, run_id, {_DIGEST_TAG: weights}, await_creation_for=0)
    client.set_tag(run_id, MODEL_TAG, f"models:/{name}/{made.version}")
    return str(made.version)


def _unsupported(error: Exception) -> bool:
    return "registry functionality is unavailable" in str(error) or "code 501" in str(error)


def _digest(folder: Path) -> str:
    whole = hashlib.sha256()
    weights = folder / "model.pth"
    for path in [weights] if weights.exists() else sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]
