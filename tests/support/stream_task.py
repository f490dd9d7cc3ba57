"""A task on numbered shards that notes which samples each step has learnt from, in the folder $NOTES."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import wellcar


def sample(record):
    number = (json.loads(record["json"]) if "json" in record else record)["id"]
    return {"id": number, "x": torch.tensor([number % 7, number % 5]) + torch.rand(2), "y": float(number % 3)}


class Notes(wellcar.Callback):
    """The last rank kills itself once at each of the steps in $KILL_AT."""

    def __init__(self, task):
        self.task, self.rank = task, int(os.environ["RANK"])
        self.folder = Path(os.environ.get("NOTES", task.scratch))

    def on_step(self, run):
        with (self.folder / f"rank-{self.rank}").open("a") as file:
            print(json.dumps([run.step, run.epoch, self.task.learnt]), file=file)
        self.task.learnt = []
        if self.task.began and not self.rank:
            (self.folder / "first-step").write_text(json.dumps([run.step, time.monotonic() - self.task.began]))
            self.task.began = None
        killed = self.folder / f"killed-{run.step}"
        is_last = self.rank == int(os.environ["WORLD_SIZE"]) - 1
        if is_last and str(run.step) in os.environ.get("KILL_AT", "").split() and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Streamed(wellcar.Task):
    class Settings(wellcar.Settings):
        buffer: int | None = None

    learnt, began = (), None

    def dataset(self, channel):
        self.began = self.began or time.monotonic()  # A checkpoint has just been read, and nothing is built yet.
        return wellcar.Shards(channel, sample, buffer=self.settings.buffer)

    def model(self):
        return nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def loss(self, model, batch):
        errors = model(batch["x"])[:, 0] - batch["y"].float()
        if errors.requires_grad:
            # A rank that has run out goes through the motions, with no gradient.
            errors.register_hook(lambda gradient: setattr(self, "learnt", batch["id"].tolist() * bool(gradient.any())))
        return wellcar.Loss(errors.square().mean(), output=batch["id"], target=batch["id"])

    def metrics(self):
        return {"count": lambda ids, _: len(ids), "distinct": lambda ids, _: len(ids.unique())}

    def callbacks(self):
        return [Notes(self)]


def learnt_by_epoch(folder):
    """The sorted ids of each epoch. Of a step that was taken again after a kill, the last time counts."""
    steps, epochs = {}, {}
    for file in folder.glob("rank-*"):
        for step, epoch, ids in map(json.loads, file.read_text().splitlines()):
            steps[step, file.name] = epoch, ids
    for epoch, ids in steps.values():
        epochs.setdefault(epoch, []).extend(ids)
    return [sorted(epochs[epoch]) for epoch in sorted(epochs)]
