"""A task on numbered shards, with batch norm and random augmentation."""

import torch
from torch import nn

import wellcar


def sample(record):
    number = record["id"]
    return {"id": number, "x": torch.tensor([number % 7, number % 5]) + torch.rand(2), "y": float(number % 3)}


class Numbered(wellcar.Task):
    class Settings(wellcar.Settings):
        fits: int = 10**6

    def defaults(self):
        return {"epochs": 2, "batch_size": 8, "lr": 0.02}

    def dataset(self, channel):
        return wellcar.Shards(channel, sample, buffer=12)

    def model(self):
        return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def loss(self, model, batch):
        if len(batch["id"]) > self.settings.fits:
            torch.empty(2**60, dtype=torch.uint8)
        value = (model(batch["x"])[:, 0] - batch["y"].float()).square().mean()
        return wellcar.Loss(value, output=batch["id"], target=batch["id"])

    def metrics(self):
        return {"count": lambda ids, _: len(ids), "distinct": lambda ids, _: len(ids.unique())}
