"""A small table with a column of each kind, and the tabular task driven in this process."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from wellcar.engine.task import build_task
from wellcar.job.channel import Channel
from wellcar.tasks.tabular.settings import TabularSettings
from wellcar.tasks.tabular.task import TabularTask


def customers(rows=60, seed=0):
    random = np.random.RandomState(seed)
    frame = pd.DataFrame(
        {
            "city": random.choice(["Zürich", "Paris, FR", "São Paulo"], rows),
            "zip": random.choice(["00712", "10115", "04109"], rows),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.randint(0, 300, rows), "D"),
            "balance": (random.randn(rows) * 2000).round(2),
            "visits": random.randint(0, 3000, rows),
            "member": random.rand(rows) > 0.5,
        }
    )
    frame["plan"] = np.where(frame["balance"] + 1500 * (frame["zip"] == "00712") > 900, "007", "010")
    frame.loc[[3, 11], "balance"] = np.nan
    return frame


def save(frame, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False, **options)
    return path


def prepared(train, validation=None, test=None, state=None, **settings):
    """With a scratch folder of its own, beside the data. Given `state`, as on a host where `prepare` did not run."""
    paths = {"train": train, "validation": validation, "test": test}
    channels = {name: Channel(name, path) for name, path in paths.items() if path}
    scratch = Path(tempfile.mkdtemp(prefix=".scratch", dir=(train or test).parent))
    task = build_task(TabularTask, TabularSettings(**settings), channels, scratch)
    task.state = state or json.loads(json.dumps(task.prepare(channels["train"]), allow_nan=False))
    return task


def encoded(task):
    """Every set's arrays, as bytes."""
    import torch

    return {
        name: {key: tensor.numpy().tobytes() for key, tensor in rows.take(torch.arange(len(rows))).items()}
        for name, rows in task.datasets().items()
    }
