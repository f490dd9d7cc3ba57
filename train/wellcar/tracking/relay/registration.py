"""What to tell the user when a finished job's model has not become a version of `register_model`."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wellcar.base.secrets import HIDDEN
from wellcar.journal.events import Event
from wellcar.tracking.relay.receipt import Receipt

NO_REGISTRY = "the server has no model registry"


def why_unregistered(
    name: str, output: Path, model: Event | None, options: Mapping[str, Any] | None, receipt: Receipt, lateness: str
) -> str | None:
    """`options` and `receipt` are those of the tracker that registers. Its upload counts only with the version made."""
    if model is None:
        return f"The job saved no model, so nothing was registered as {name}. Save one in the model folder."
    if receipt.uploaded.get(model["path"]) == model["time"]:
        return None
    folder = Path(os.path.normpath(output / model["path"]))
    lead = f"The model was not registered as {name}"
    if folder.name in receipt.skipped:
        return f"{lead}: {folder} does not hold it. Put it there, and run: wellcar sync {shlex.quote(str(output))}"
    cause = "a run object of azureml-core cannot register models" if options is None else receipt.error or lateness
    uri = (options or {}).get("uri")
    if options is None or cause == NO_REGISTRY or HIDDEN in str(uri):
        where = ["--mlflow_uri", "URI"]
    else:
        where = ["--mlflow_uri", uri] if uri else []
    if all((folder / file).is_file() for file in ("model.json", "model.pth")):
        # With the run's id, a version that was made but not confirmed is found, and not made twice.
        run_id = "URI" not in where and (receipt.details.get("run_id") or (options or {}).get("run_id"))
        words = ["register", "MODEL", "--name", name, *where, *(["--mlflow_run_id", run_id] if run_id else [])]
        what = f"MODEL is {folder}, a copy of it, or the job's model.tar.gz"
    else:
        words = ["sync", "OUTPUT", *(where if "URI" in where else [])]
        what = f"OUTPUT is {output} or a copy of it, with the model at OUTPUT/{model['path']}"
    return f"{lead}: {cause}. It is trained and saved. From any machine, run `wellcar {shlex.join(words)}`. {what}."
