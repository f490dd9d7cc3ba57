"""A small convolutional network, for small images and for training from nothing."""

import torch
from torch import nn

from wellcar.data.images.decode import Shape


class SmallCNN(nn.Module):
    """Convolutions that halve the image until it is at most 4 pixels across, then two linear layers."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        layers: list[nn.Module] = []
        features = 32
        while len(layers) < 2 or max(height, width) > 4:
            halve = max(height, width) > 4
            layers.append(_block(channels, features, halve))
            channels, features = features, min(2 * features, 256)
            if halve:
                height, width = -(-height // 2), -(-width // 2)
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(channels * height * width, 256),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2),
            nn.Linear(256, classes),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.features(images))
        return logits


def _block(inputs: int, outputs: int, halve: bool) -> nn.Module:
    # Pooling first leaves the norm and the activation a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if halve else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )
