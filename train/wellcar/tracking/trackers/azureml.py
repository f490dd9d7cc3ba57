"""AzureML through SDK v1's run object: the job's own, or one that the user hands in."""

import os
import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError
from wellcar.base.processes import import_quickly
from wellcar.tracking import system_metrics
from wellcar.tracking.tracker import Point, Tracker, http_status, is_http_refusal, legal
from wellcar.tracking.trackers import azureml_limits
from wellcar.tracking.trackers.refusals import Refusals
from wellcar.tracking.trackers.uploads import ParamsFile, upload


class _Metrics(Tracker):
    """What a step's run and its parent have in common. The platform ends both, so we end neither."""

    batch_size = azureml_limits.POINTS
    longest_series = azureml_limits.ROWS
    _target: Any = None

    def metric_name(self, name: str) -> str:
        return legal(name)

    def log_tags(self, tags: Mapping[str, str]) -> None:
        if self._target:
            self._limits.monitor(tags.get("monitor"))

    def log_metrics(self, points: Sequence[Point]) -> None:
        if self._target:
            self._metrics.send(self._limits.points(points), self._send_points)

    def is_refusal(self, error: Exception) -> bool:
        return is_http_refusal(error) or super().is_refusal(error)

    def _send_points(self, points: Sequence[Point]) -> None:
        for problem in _post(self._target, points):
            self._metrics.report("a metric", problem)

    def _refusals(self, what: str) -> Refusals:
        return Refusals(what, lambda: _names(self._target), self.run.warn)

    def _own_run(self) -> Any:
        if self.run.live is not None:
            # What `Run.get_context()` gives on a laptop. It would print every point.
            return None if type(self.run.live).__name__ == "_OfflineRun" else self.run.live
        if os.environ.get("AZUREML_RUN_ID") != self.run.options["run_id"] or "AZUREML_RUN_TOKEN" not in os.environ:
            raise UserError(
                "the run's token is only there inside its own job. From elsewhere, give wellcar sync "
                f"the workspace's --mlflow_uri azureml://... and --mlflow_run_id {self.run.options['run_id']}"
            )
        # The courier tries again itself. The client's own pauses last minutes.
        os.environ["AZUREML_DEFAULT_RETRIES"] = "0"
        return import_quickly("azureml.core").Run.get_context(allow_offline=False)

    def _adopt(self, target: Any) -> None:
        if target is not None:
            if self.run.live is None:
                _client(target)._client.config.retry_policy.retries = 0
            properties, tags = (getattr(target, name, None) or () for name in ("properties", "tags"))
            quota = azureml_limits.Quota("properties", azureml_limits.PROPERTIES, properties, self.run.warn)
            self._limits = azureml_limits.Limits(_names(target), quota, tags, legal, self.run.warn)
            self._metrics = self._refusals("metric")
        self._target = target

    def _held(self, run: Any) -> dict[str, int]:
        held: dict[str, int] = {}
        since = _when(self.run.started)
        for name in _names(run):
            series = _client(run).get_metric_dto_for_run_v2(name, start_time=since)
            if steps := [point.step for point in getattr(series, "value", None) or () if point.step is not None]:
                held[name] = max(steps)
        return held


class AzureMLTracker(_Metrics):
    def open(self) -> Mapping[str, str]:
        self._adopt(self._own_run())
        if self._target is None:
            self.run.warn("This is not an AzureML job, so nothing is sent to it.")
            return {}
        self._properties = dict(getattr(self._target, "properties", None) or {})
        self._params, self._tags = self._refusals("param"), self._refusals("tag")
        self._params_file = ParamsFile(self.log_artifact)
        return {"run_id": self._target.id, "link": f"run {self._target.id}"}

    def held(self) -> Mapping[str, int]:
        return self._held(self._target)

    def log_params(self, params: Mapping[str, Any]) -> None:
        """SDK v1 has no params. Properties come closest: they cannot change, and are apart from the 50 tags."""
        if not self._target:
            return
        values, stored = self._limits.params(params), self._properties
        try:
            if len(values) < len(params):
                self._params_file.send(params)
        finally:  # The run's storage can be out of reach while its history is not.
            self._params.send([item for item in values.items() if item[0] not in stored], self._add_properties)
        if self._params.names:
            self._params_file.send(params)
        tagged = getattr(self._target, "tags", None) or {}
        tags = {name: legal(f"changed.{name}", azureml_limits.LONGEST_KEY) for name in values if name in stored}
        self._set_tags(
            {tag: values[name] for name, tag in tags.items() if stored[name] != values[name] or tag in tagged}
        )

    def log_tags(self, tags: Mapping[str, str]) -> None:
        super().log_tags(tags)
        self._set_tags(tags)

    def log_artifact(self, path: Path, role: str) -> None:
        if not self._target or role == "checkpoint":
            return
        if role != "model" or not azureml_limits.is_kept_by_platform(path, self._target.id):
            place = "model" if role == "model" else path.name
            upload(path, place, lambda name, file: self._target.upload_file(name.as_posix(), str(file)))

    def set_status(self, status: str, message: str, time: int) -> None:
        self._set_tags(dict(zip(azureml_limits.STATUS_TAGS, (status, message), strict=True)))

    def _add_properties(self, items: list[tuple[str, str]]) -> None:
        self._target.add_properties(dict(items))
        self._properties.update(items)

    def _set_tags(self, tags: Mapping[str, str]) -> None:
        if self._target:
            self._tags.send(self._limits.tags(tags).items(), lambda items: self._target.set_tags(dict(items)))


class AzureMLParent(_Metrics):
    """The pipeline run above this step. It gets the metrics and nothing else."""

    def open(self) -> Mapping[str, str]:
        self._child = self._own_run()
        parent = getattr(self._child, "parent", None)
        if parent is not None and azureml_limits.is_sweep(parent.id, getattr(parent, "type", None)):
            parent = None
        self._adopt(parent)
        return {"run_id": self._target.id} if self._target else {}

    def held(self) -> Mapping[str, int]:
        return azureml_limits.held_by_both(self._held(self._target), self._held(self._child)) if self._target else {}

    def log_metrics(self, points: Sequence[Point]) -> None:
        super().log_metrics([point for point in points if not point.name.startswith(system_metrics.PREFIX)])


def _client(run: Any) -> Any:
    """`Run.log` only queues: it hides failures and keeps every point in memory. The client beneath it does neither.

    It is private, but SDK v1 has had its last release. A wrapper around a run has none, and gets the public calls.
    """
    return run._client.metrics if any(kind.__module__.startswith("azureml.") for kind in type(run).__mro__) else None


def _names(run: Any) -> list[str]:
    try:
        return list(_client(run).list_metric_names_for_run_id()) if _client(run) else []
    except Exception as error:
        if http_status(error) == 404:
            return []
        raise


def _post(run: Any, points: Sequence[Point]) -> list[str]:
    """Returns the service's reasons for the metrics that it refused."""
    if (client := _client(run)) is None:
        for point in points:
            run.log(point.name, float(point.value), step=point.step)
        run.flush()
        return []
    from azureml._restclient import models

    series: dict[str, list[Any]] = {}
    for name, value, step, time in points:
        identity = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{run.id}/{name}/{step}/{time}/{value}"))
        series.setdefault(name, []).append(models.MetricV2Value(identity, _when(time), step, {name: float(value)}))
    kind = models.MetricProperties(ux_metric_type="azureml.v1.scalar")
    metrics = [
        models.MetricV2Dto(name=name, columns={name: "Double"}, value=values, properties=kind)
        for name, values in series.items()
    ]
    batch = models.BatchMetricV2Dto(values=metrics, report_errors=True)
    reply = client._execute_with_workspace_run_arguments(client._client.metric.post_run_metrics, batch)
    return [item.error_response.error.message for item in getattr(reply, "errors", None) or ()]


def _when(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
