"""Follow a SageMaker training job: its phases, and every host's log."""

import time
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from wellcar.base.console import say

_GROUP = "/aws/sagemaker/TrainingJobs"
_POLL_SECONDS = 5


def follow(session: Any, name: str) -> dict[str, Any]:
    """Print the job's log until it has ended, and return its last description."""
    sagemaker, logs = session.client("sagemaker"), session.client("logs")
    positions: dict[str, dict[str, str]] = {}
    phase, warned = None, False
    while True:
        job: dict[str, Any] = sagemaker.describe_training_job(TrainingJobName=name)
        if job["SecondaryStatus"] != phase:
            phase = job["SecondaryStatus"]
            say(f"{name}: {phase}")
        ended = job["TrainingJobStatus"] not in ("InProgress", "Stopping")
        try:
            _print_new_lines(logs, name, positions)
            # The last lines can reach CloudWatch after the status has changed.
            if ended and positions:
                time.sleep(_POLL_SECONDS)
                _print_new_lines(logs, name, positions)
        except (BotoCoreError, ClientError) as error:
            # The group does not exist until an account's first job writes to it.
            if not warned and "ResourceNotFound" not in str(error):
                say(f"Cannot read the log, so only the status is followed: {error}")
                warned = True
        if ended:
            return job
        time.sleep(_POLL_SECONDS)


def _print_new_lines(logs: Any, name: str, positions: dict[str, dict[str, str]]) -> None:
    pages = logs.get_paginator("describe_log_streams").paginate(logGroupName=_GROUP, logStreamNamePrefix=f"{name}/")
    for stream in pages.search("logStreams[].logStreamName"):
        # A stream is JOB/algo-N-TIME. The first host's lines stay as they are, since they hold the metric lines.
        host = stream.split("/")[1].rsplit("-", 1)[0]
        prefix = "" if host == "algo-1" else f"[{host}] "
        while True:
            position = positions.get(stream, {})
            page = logs.get_log_events(logGroupName=_GROUP, logStreamName=stream, startFromHead=True, **position)
            for event in page["events"]:
                print(prefix + event["message"], flush=True)
            positions[stream] = {"nextToken": page["nextForwardToken"]}
            if positions[stream] == position:
                break
