"""A small convolutional network under the library Trainer."""

import contextlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wellcar


def train_convolutions(device="cpu", layout=torch.contiguous_format, **settings):
    """Three epochs of six steps. Returns the network, also after a stop."""
    torch.manual_seed(0)
    images = torch.randn(48, 3, 8, 8)
    loader = DataLoader(TensorDataset(images, (images.mean((1, 2, 3)) > 0).long()), 8, shuffle=True)
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 2)]
    network = nn.Sequential(*layers).to(device, memory_format=layout)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    with contextlib.suppress(SystemExit):
        wellcar.Trainer(**settings).run(loader, network, optimizer, nn.CrossEntropyLoss(), 3, device)
    return network
