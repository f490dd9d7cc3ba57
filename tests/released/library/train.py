"""Stops itself after the step that is given, if one is."""

import os
import signal
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wellcar


class Stopper(wellcar.Callback):
    def on_step(self, run):
        if sys.argv[1:] == [str(run.step)]:
            os.kill(os.getpid(), signal.SIGTERM)


torch.manual_seed(0)
features = torch.arange(48.0).view(24, 2) / 16
loader = DataLoader(TensorDataset(features, features[:, :1] - 1), batch_size=4, shuffle=True)
network = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
trainer = wellcar.Trainer(checkpoint_dir="checkpoints", keep_checkpoints=1, trackers="none", callbacks=[Stopper()])
trainer.run(loader, network, torch.optim.Adam(network.parameters(), 0.05), nn.MSELoss(), 3, "cpu", "model")
