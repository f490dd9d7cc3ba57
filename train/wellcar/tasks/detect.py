"""Tell the task from the training data. The supervisor calls this, so it loads no torch."""

from collections.abc import Mapping
from typing import Any

from wellcar.job.channel import Channel


def detect_task(train: Channel, values: Mapping[str, Any]) -> str:
    """`values` are the raw settings, under their canonical names."""
    return "tabular"
