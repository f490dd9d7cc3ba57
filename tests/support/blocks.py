"""A user's task of repeated blocks, whose settings give it the habits that strain several GPUs."""

import os
import time

import torch
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.checkpoint import checkpoint

import wellcar

TASK = f"{__file__}:Blocks"
WIDTH = 128
if "AT_IMPORT" in os.environ:
    TABLE = torch.ones(1, device="cuda")


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.linear, self.habit = nn.Linear(WIDTH, WIDTH), habit
        self.norm = nn.BatchNorm1d(WIDTH) if habit == "norm" else nn.Identity()

    def forward(self, values):
        if self.habit == "no_autocast":
            with torch.autocast(values.device.type, enabled=False):
                return values + self.linear(values.float()).tanh()
        return values + self.norm(self.linear(values).flatten(0, 1)).view_as(values).tanh()


class Blocks(wellcar.Task):
    class Settings(wellcar.Settings):
        blocks: int = 4
        length: int = 1
        longest: int = 1
        """The length of sample 34, which seed 0 puts in the last batch of 16."""
        habit: str = ""

    def defaults(self):
        return {"batch_size": 16, "epochs": 1, "optimizer": "sgd", "lr": 0.01}

    def model(self):
        model = nn.Sequential(*(Block(self.settings.habit) for _ in range(self.settings.blocks)))
        if self.settings.habit == "reentrant":
            for parameter in model[0].parameters():
                parameter.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return model

    def dataset(self, channel):
        lengths = [self.settings.longest if index == 34 else self.settings.length for index in range(96)]
        draw = torch.Generator().manual_seed(0)
        return [torch.randn(length, WIDTH, generator=draw) for length in lengths]

    def collate(self, samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

    def loss(self, model, batch):
        habit, real = self.settings.habit, batch.any(-1)
        if habit == "spin":
            while True:
                pass
        if habit == "compile" and not vars(self).setdefault("compiled", False):
            self.compiled = work_for(float(os.environ["BUSY_SECONDS"]))
        if habit == "host_tensor":
            batch = batch + torch.ones(WIDTH)
        if habit == "own_collective":
            return all_reduce(model(batch).square().mean())
        if habit == "reentrant":
            # The last block is both inside two checkpoints and outside them.
            output = model[-1](batch)
            for _ in range(2):
                output = checkpoint(model[1:], model[0](output), use_reentrant=True)
        else:
            output = model(batch)
        return wellcar.Loss((output.float().square().mean(-1) * real).sum() / real.sum(), real.sum())


def work_for(seconds):
    """As a compiler does: always busy, and in ever other calls."""

    def descend(depth, until):
        if depth:
            descend(depth - 1, until)
        while time.monotonic() < until:
            pass

    for depth in range(int(seconds * 10)):
        descend(depth, time.monotonic() + 0.1)
    return True
