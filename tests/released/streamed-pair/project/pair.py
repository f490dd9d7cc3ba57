import os
import signal

import torch
from torch import nn

import wellcar


class Pair(wellcar.Task):
    def dataset(self, channel):
        return wellcar.Shards(channel, lambda record: torch.tensor([record["x"], record["y"]]), buffer=5)

    def model(self):
        return nn.ModuleDict({"there": nn.Linear(1, 1), "back": nn.Linear(1, 1)})

    def optimizer(self, model):
        return {name: torch.optim.Adam(part.parameters(), 0.1) for name, part in model.items()}

    def train_step(self, run, batch):
        losses = {}
        for name, rows in ("there", batch), ("back", batch.flip(1)):
            losses[f"{name}_loss"] = loss = nn.functional.mse_loss(run.model[name](rows[:, :1]), rows[:, 1:])
            run.optimizers[name].zero_grad()
            run.backward(loss)
            run.optimizers[name].step()
        if os.environ.get("STOP_AT") == str(run.step):
            os.kill(os.getpid(), signal.SIGTERM)
        return losses
