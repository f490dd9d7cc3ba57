"""The job that both contenders run, and the log of its steps."""

import os
import time

import torch
from torch import nn

BATCH_SIZE, ROWS, WIDTH = 1024, 1 << 16, 1024


def network() -> nn.Module:
    """3.2 million parameters, so a checkpoint with Adam's state has 39 MB."""
    hidden = (layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU()))
    return nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, 1))


def samples() -> torch.utils.data.TensorDataset:
    features = torch.randn(ROWS, 64, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(features, features[:, :8].sum(1, keepdim=True).sin())


def note_step(step: int, began: float) -> None:
    """From the start of the forward pass to the end of the optimizer's step."""
    with open(f"steps-{os.environ['RANK']}.txt", "a") as file:
        file.write(f"{step} {began} {time.time()} {os.getpid()}\n")
