"""The global random states: Python's, numpy's, torch's and the GPU's."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(*parts: int | str) -> int:
    """A seed that follows from `parts` alone."""
    return zlib.crc32(repr(parts).encode())


def seed_all(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def capture(device: torch.device = CPU) -> dict[str, Any]:
    """Only tensors and plain values, so that it loads with `weights_only`."""
    numpy: Any = np.random.get_state()
    name, keys, *rest = numpy
    state = {"python": random.getstate(), "numpy": (name, keys.tolist(), *rest), "torch": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def aside(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Give the block random numbers of its own, so that what follows is the same however much of it ran."""
    state = capture(device)
    try:
        seed_all(seed, device)
        yield
    finally:
        restore(state, device)
