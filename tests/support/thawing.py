"""A task whose callback changes what is trained after the first epoch, which is four steps."""

import torch
from torch import nn

import wellcar


class Thaw(wellcar.Callback):
    def on_start(self, run):
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.7)

    def on_epoch(self, run, metrics):
        self.scheduler.step()
        if run.step == 4:
            run.optimizer.add_param_group({"params": run.model[0].requires_grad_().parameters(), "lr": 0.05})
            run.model[1].requires_grad_(False)
            run.model[3].p = 0.1


class Thawing(wellcar.Task):
    class Settings(wellcar.Settings):
        batch_size: int = 32

    def datasets(self):
        return {"train": torch.arange(128) % 9, "validation": torch.arange(9)}

    def model(self):
        table = nn.Embedding(9, 5).requires_grad_(False)
        return nn.Sequential(table, nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 1))

    def loss(self, model, batch):
        return (model(batch)[:, 0] - batch % 3).square().mean()

    def callbacks(self):
        return [Thaw()]
