"""SageMaker describes a job in files under /opt/ml."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wellcar.job.errors import UserError
from wellcar.job.job import Cluster, Source
from wellcar.job.values import literal
from wellcar.platforms.platform import Platform

# SIGKILL follows SIGTERM after 120 seconds.
_STOP_TIMEOUT = 100
_OBJECTIVE = "_tuning_objective_metric"


def detect(environ: Mapping[str, str]) -> bool:
    return any(os.path.exists(_config(environ, name)) for name in ("hyperparameters", "resourceconfig"))


def failure_file(environ: Mapping[str, str]) -> Path | None:
    return _base(environ) / "output" / "failure"


def read(environ: Mapping[str, str]) -> Platform:
    base = _base(environ)
    hyperparameters, channels, resources = (
        _read_json(_config(environ, name)) for name in ("hyperparameters", "inputdataconfig", "resourceconfig")
    )
    hosts = tuple(sorted(resources.get("hosts") or ["algo-1"]))
    index = hosts.index(resources.get("current_host", hosts[0]))
    tags = {
        "sagemaker.job_name": environ.get("TRAINING_JOB_NAME"),
        "sagemaker.job_arn": environ.get("TRAINING_JOB_ARN"),
        "sagemaker.instance_type": resources.get("current_instance_type"),
        "sagemaker.tuning_objective": literal(hyperparameters.get(_OBJECTIVE)),
    }
    return Platform(
        "sagemaker",
        # The SDK and the tuner add keys of their own.
        values={
            name: value for name, value in hyperparameters.items() if not name.startswith(("sagemaker_", "_tuning"))
        },
        sources={name: _source(base, name, channel, len(hosts)) for name, channel in channels.items()},
        cluster=Cluster(len(hosts), index, hosts[0], interface=resources.get("network_interface_name"), names=hosts),
        output=base / "output" / "data",
        model=base / "model",
        checkpoints=base / "checkpoints",
        job_name=environ.get("TRAINING_JOB_NAME"),
        tags={name: str(value) for name, value in tags.items() if value},
        trial=_OBJECTIVE in hyperparameters,
        stop_timeout=_STOP_TIMEOUT,
    )


def _source(base: Path, name: str, channel: Mapping[str, Any], hosts: int) -> Source:
    if channel.get("TrainingInputMode") == "Pipe":
        raise UserError(
            f"Channel {name} is in Pipe mode, which can be neither shuffled nor resumed. "
            'Use input_mode="FastFile": it streams from S3 too, with no wait for a download.'
        )
    sharded = hosts > 1 and channel.get("S3DistributionType") == "ShardedByS3Key"
    return Source(str(base / "input" / "data" / name), sharded)


def _base(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml").absolute()


def _config(environ: Mapping[str, str], name: str) -> Path:
    return _base(environ) / "input" / "config" / f"{name}.json"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path} as a JSON object: {error}.") from None
