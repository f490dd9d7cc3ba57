"""The data and the models that every contender shares. It needs only torch and numpy."""

import gzip
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from stopwatch import steps, timed

BATCH = 64
LR = 1e-3


def fashion() -> tuple[torch.Tensor, torch.Tensor]:
    """Fashion-MNIST's training images, flat and from 0 to 1, and their labels."""

    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress(Path(os.environ["SPEED_FASHION"], name).read_bytes())
        return torch.from_numpy(np.frombuffer(data, np.uint8, offset=header).copy())

    return read("train-images-idx3-ubyte.gz", 16).view(-1, 784) / 255, read("train-labels-idx1-ubyte.gz", 8).long()


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return timed(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)))


def wide(megabytes: int) -> nn.Module:
    """With Adam's two moments, its checkpoint has this size."""
    width = round((megabytes * 1e6 / 3 / 4 / 8) ** 0.5)
    return timed(nn.Sequential(*(nn.Linear(width, width) for _ in range(8))))


class IndexBatches:
    """Shuffled batches by one index operation each: the fastest way to feed tensors that are in memory."""

    def __init__(self, *tensors: torch.Tensor, size: int = BATCH) -> None:
        self.tensors, self.size = tensors, size

    def __len__(self) -> int:
        return -(-len(self.tensors[0]) // self.size)

    def __iter__(self) -> Any:
        for rows in torch.randperm(len(self.tensors[0])).split(self.size):
            yield [tensor.index_select(0, rows) for tensor in self.tensors]


def loader(tuned: bool) -> Any:
    if tuned:
        return IndexBatches(*fashion())
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*fashion()), BATCH, shuffle=True)


def adam(model: nn.Module, tuned: bool) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), LR, fused=tuned or None)


def endless(batches: Any) -> Any:
    """As many batches as there are to be steps, epoch after epoch."""
    left = steps()
    while left:
        for batch in batches:
            yield batch
            if not (left := left - 1):
                return
