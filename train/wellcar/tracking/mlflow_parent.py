"""Find or create a parent run. MLflow's run names are not unique, so jobs that race have to agree afterwards."""

import re
from collections.abc import Callable
from typing import Any

from wellcar.tracking.mlflow_client import is_missing, is_refusal
from wellcar.tracking.names import digest

PARENT_TAG = "mlflow.parentRunId"
CHILD_OF = "wellcar.child_of"
_MADE_FOR = "wellcar.parent"


def parent_by_id(client: Any, parent: str, warn: Callable[[str], None]) -> Any:
    if not re.fullmatch(r"[\w-]{1,256}", parent, re.ASCII):
        return None
    try:
        return client.get_run(parent)
    except Exception as error:
        if not (is_missing(error) or is_refusal(error)):
            raise
    if re.fullmatch(r"[0-9a-f]{32}", parent):
        warn(f"No run has the id {parent}, so parent_run is taken as a name.")
    return None


def nest_by_name(client: Any, experiment_id: str, name: str, child: str) -> None:
    """Put `child` under the oldest run of that name, and merge into it any that racing jobs made.

    It looks again after every change. So of two jobs, the one that writes last sees what both wrote.
    """
    chosen = None
    while True:
        found = _candidates(client, experiment_id, name, child)
        if not found:
            made = client.create_run(experiment_id, run_name=name, tags={_MADE_FOR: digest(name, 32)})
            # It only holds others, and nobody would end it later.
            client.set_terminated(made.info.run_id)
            found = _candidates(client, experiment_id, name, child) or [made]
        oldest = found[0].info.run_id
        for twin in (run.info.run_id for run in found[1:] if _MADE_FOR in run.data.tags):
            for run in client.search_runs([experiment_id], f"tags.`{PARENT_TAG}` = '{twin}'"):
                client.set_tag(run.info.run_id, PARENT_TAG, oldest)
            client.delete_run(twin)
        if oldest == chosen:
            return
        client.set_tag(child, PARENT_TAG, chosen := oldest)


def _candidates(client: Any, experiment_id: str, name: str, child: str) -> list[Any]:
    filters = [f"tags.`{_MADE_FOR}` = '{digest(name, 32)}'"]
    # A filter has no escapes. A name that it cannot quote is found by its digest alone.
    if "\\" not in name and (quote := next((mark for mark in "'\"" if mark not in name), None)):
        filters.append(f"tags.`mlflow.runName` = {quote}{name}{quote}")
    runs = {run.info.run_id: run for query in filters for run in client.search_runs([experiment_id], query)}
    # Children may be named as their parent is.
    parents = [run for key, run in runs.items() if key != child and run.data.tags.get(CHILD_OF) != name]
    return sorted(parents, key=lambda run: (run.info.start_time or 0, run.info.run_id))
