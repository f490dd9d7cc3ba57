"""wellcar's side: tasks with the stopwatch in their models."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import wellcar
import workloads
from stopwatch import timed
from wellcar.tasks.image.task import ImageTask
from wellcar.tasks.text.task import TextTask


class Mlp(wellcar.Task):
    def model(self) -> nn.Module:
        return workloads.mlp()

    def dataset(self, channel: wellcar.Channel) -> wellcar.Arrays:
        return wellcar.Arrays(dict(zip(("features", "target"), workloads.fashion(), strict=True)))

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch["features"]), batch["target"])


class StreamedMlp(wellcar.Task):
    def model(self) -> nn.Module:
        return workloads.mlp()

    def dataset(self, channel: wellcar.Channel) -> wellcar.Shards:
        from shard_files import sample

        return wellcar.Shards(channel, sample)

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


class StepEnds(wellcar.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, run: Any) -> None:
        self.times.append(time.time())

    def on_end(self, run: Any, metrics: Any) -> None:
        Path("ends.json").write_text(json.dumps(self.times))


class Wide(wellcar.Task):
    class Settings(wellcar.Settings):
        megabytes: int = 400

    def model(self) -> nn.Module:
        return workloads.wide(self.settings.megabytes)

    def dataset(self, channel: wellcar.Channel) -> wellcar.Arrays:
        return wellcar.Arrays({"value": torch.rand(100_000, 1)})

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        return model(batch["value"].expand(-1, model[0].in_features)).square().mean()

    def callbacks(self) -> list[wellcar.Callback]:
        return [StepEnds()]


class Image(ImageTask):
    def model(self) -> nn.Module:
        return timed(super().model())


class Text(TextTask):
    def model(self) -> nn.Module:
        return timed(super().model())
