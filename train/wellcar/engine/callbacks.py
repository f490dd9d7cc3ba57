"""Users' code that runs at set points of the loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import nn


class Run(Protocol):
    """What a callback sees of the loop."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def step(self) -> int:
        """Steps done, in all epochs."""

    @property
    def epoch(self) -> int:
        """Epochs done."""

    @property
    def rank(self) -> int: ...

    def stop(self) -> None:
        """Finish as early stopping does, at the end of this epoch. Any one rank may ask."""

    def save(self, path: str | Path) -> None:
        """Write the whole training state to one file. Every rank must call this; rank 0 writes."""

    def restore(self, path: str | Path) -> None:
        """Go on from a file that `save` wrote. Call it in `on_start`, on every rank."""


class Callback:
    """Override the hooks that you need. They run on every rank.

    A callback with `state_dict` and `load_state_dict` is saved in checkpoints.
    """

    def on_start(self, run: Run) -> None:
        """Before the first step of this process, after any checkpoint has been loaded."""

    def on_step(self, run: Run) -> None:
        """After each optimizer step. The gradients are still there."""

    def on_epoch(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After each epoch has been scored."""

    def on_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After a finished run, with the weights to be saved in the model, and their metrics."""
