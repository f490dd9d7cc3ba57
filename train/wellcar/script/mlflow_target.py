"""Which MLflow a script's own client talks to."""

import json
import os
from pathlib import Path

from wellcar.job.job import Job
from wellcar.journal.facts import Facts
from wellcar.script.mlflow_bridge import OF_ONE_SERVER, VARIABLE
from wellcar.tracking.relay.plan import mlflow_uri
from wellcar.tracking.trackers.mlflow_store import DATABASE

# The store in the output folder that a script uses if the job has no MLflow, or its server does not answer.
SPARE = "script-mlflow"


def mlflow_variables(job: Job, journal: Path | None) -> dict[str, str | None]:
    """Changes to the script's environment. Only the rank that is given the `journal` joins the run."""
    offered, server = os.environ.get("MLFLOW_TRACKING_URI"), mlflow_uri(job.settings)
    variables: dict[str, str | None] = {"MLFLOW_TRACKING_URI": server, VARIABLE: None}
    if offered and job.settings.mlflow_uri not in (None, offered):
        variables |= dict.fromkeys(OF_ONE_SERVER + ("MLFLOW_TRACKING_TOKEN",) * offered.startswith("azureml:"))
    if journal is None:
        return variables | {"MLFLOW_TRACKING_URI": server or f"sqlite:///{job.scratch}/mlflow-{os.environ['RANK']}.db"}
    start = Facts().read(journal).starts[-1]
    planned = start["tracking"]["trackers"]
    tracker = "mlflow" if "mlflow" in planned else "azureml" if "uri" in planned.get("azureml", {}) else None
    if server and not tracker:
        return variables  # The user has kept the job out of that server, so the script uses it directly.
    if not server:
        folder = (
            (journal.parent.resolve() / planned["mlflow"]["store"]).resolve() if tracker else journal.parent / SPARE
        )
        variables |= dict.fromkeys(() if job.settings.mlflow_run_id else OF_ONE_SERVER)
        server = f"sqlite:///{folder / DATABASE}"
    folders = {"output": str(journal.parent), "spare": str(journal.parent / SPARE)}
    target = {"uri": server, "tracker": tracker, "attempt": start["time"], **folders}
    return variables | {"MLFLOW_TRACKING_URI": server, VARIABLE: json.dumps(target)}


def spare_artifacts(output: Path) -> list[Path]:
    """What the script logged to its stand-in for the job's run."""
    return sorted((output / SPARE / "run").glob("*/artifacts/*"))
