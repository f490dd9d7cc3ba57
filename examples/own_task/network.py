from torch import nn


def build(features: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, 1), nn.Flatten(0))
