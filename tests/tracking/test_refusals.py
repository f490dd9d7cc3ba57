import json
from pathlib import Path

import pytest
from mlflow.exceptions import MlflowException

from support.jobs import wait_until
from support.journals import Attempt, each_once
from support.mlflow_server import Proxy, points, runs
from wellcar.tracking.trackers.refusals import Refusals


def test_a_refused_name_costs_only_itself_and_a_run_that_takes_nothing_loses_nothing(
    server, on_server, tmp_path, capsys
):
    with Proxy(server) as proxy:
        proxy.refused, proxy.faults["log-batch"] = b"unwanted", 400
        job = Attempt(tmp_path, **{**on_server, "mlflow_uri": proxy.uri})
        job.append("params", values={"unwanted": 1, "lr": 0.1})
        job.append("tags", values={"unwanted": "x", "device": "cpu"})
        job.steps(1, 600, ["unwanted/a", "batch_loss", "unwanted/b", "lr"])
        assert not wait_until(lambda: (receipt := job.receipt()).error and receipt).warnings
        proxy.faults.clear()
        assert job.end()
    (run,) = runs(server.client, on_server["experiment"])
    for name in ("batch_loss", "lr"):
        assert points(server.client, run.info.run_id, name) == each_once(1, 600)
    assert (run.data.params, run.data.tags["device"]) == ({"lr": "0.1"}, "cpu")
    file = Path(f"{server.folder}/mlartifacts{run.info.artifact_uri.partition(':')[2]}/params.json")
    assert json.loads(file.read_text()) == {"unwanted": 1, "lr": 0.1}
    said = capsys.readouterr().err
    assert [said.count(f"It refused the {kind} unwanted") for kind in ("metric", "param", "tag")] == [1, 1, 1]


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_an_outage_in_the_middle_of_a_split_neither_loses_nor_repeats(status):
    stored, warnings, outages = [], [], [status]

    def send(items):
        error = MlflowException("No.")
        if ("bad", 1) in items:
            error.get_http_status_code = lambda: 400
            raise error
        if ("last", 1) in items and outages:
            outages.clear()
            error.get_http_status_code = lambda: status
            raise error
        stored.extend(items)

    refusals = Refusals("metric", lambda: None, warnings.append)
    batch = [("first", 1), ("bad", 1), ("last", 1), ("first", 2)]
    with pytest.raises(MlflowException):
        refusals.send(batch, send)
    refusals.send(batch, send)
    assert (stored, len(warnings)) == ([("first", 1), ("first", 2), ("last", 1)], 1)
