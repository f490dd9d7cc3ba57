"""What a platform says about a job."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wellcar.job.job import Cluster, Source


@dataclass(frozen=True)
class Platform:
    name: str
    values: Mapping[str, Any] = field(default_factory=dict)
    optional_values: Mapping[str, Any] = field(default_factory=dict)
    """Values that are mixed with keys of the platform's own, so an unknown name among them is no error."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that hold unless the user gives them in any way."""
    program: Mapping[str, str] = field(default_factory=dict)
    """`script` and `source_dir`, where the platform has its own way to give them."""
    wants_ranks: bool = False
    """Whether the platform was asked to start its script with torchrun."""
    ml_folder: Path | None = None
    """The /opt/ml that the job really has."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    cluster: Cluster = field(default_factory=Cluster)
    output: Path | None = None
    model: Path | None = None
    checkpoints: Path | None = None
    job_name: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    trackers: tuple[str, ...] = ()
    trial: bool = False
    """Whether the platform's own tuner started this job."""
    # `docker stop` allows ten seconds.
    stop_timeout: float = 8
    attended: bool = False
