"""Read a state dict, without unpickling anything else."""

import pickle
from pathlib import Path

import torch

from wellcar.job.errors import UserError


def read_weights(file: Path) -> dict[str, torch.Tensor]:
    try:
        weights = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(
            f"{file} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Copy it again, or save it with torch.save(model.state_dict(), path)."
        ) from None
    if not isinstance(weights, dict) or not any(isinstance(value, torch.Tensor) for value in weights.values()):
        raise UserError(f"{file} is not a state dict. Save it with torch.save(model.state_dict(), path).")
    return weights
