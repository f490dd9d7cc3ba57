"""Tasks for the image tests, which mount this file into their containers."""

import os
import time

import torch
from torch import nn

import wellcar


class Toy(wellcar.Task):
    """Shuffling and dropout make any inexact resume show. With DAWDLE set, it waits mid-run for a test to act."""

    calls = 0

    def model(self):
        return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))

    def dataset(self, channel):
        features = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
        return list(zip(features, features.sum(1, keepdim=True).sin(), strict=True))

    def loss(self, model, batch):
        self.calls += 1
        if "DAWDLE" in os.environ and self.calls > 30:
            print("dawdling", flush=True)
            time.sleep(1)
        return nn.functional.mse_loss(model(batch[0]), batch[1])


class Bulky(wellcar.Task):
    """A batch of 32 samples is 96 MB, more than all of Docker's default shared memory."""

    def model(self):
        return nn.Linear(3, 1)

    def dataset(self, channel):
        return Pictures()

    def loss(self, model, batch):
        return model(batch.mean((2, 3))).square().mean()


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.full((3, 512, 512), index / 96)
