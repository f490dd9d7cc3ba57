"""Put a model in evaluation mode for a while."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module is in the mode that it had, so a part that the user has frozen stays frozen.

    The modes go back through `train()`, which a model may override: some swap kernels or merge adapters there.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        # Parents come first, and a parent's call also sets its children.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)
                module.training = mode
