"""How a batch travels: from a data worker through shared memory, and then to the device."""

import shutil
from pathlib import Path
from typing import Any

import torch

from wellcar.base import console
from wellcar.engine.nests import count_bytes, map_tensors

_SHARED = Path("/dev/shm")
# Later batches may be larger than the one that was measured.
_MARGIN = 1.5


class Transfer:
    def __init__(self, device: torch.device, prefetch: bool) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if prefetch and device.type == "cuda" else None

    def __call__(self, batch: Any) -> Any:
        if self._device.type == "cpu":
            return batch
        return map_tensors(batch, self._copy_aside if self._stream else self._copy)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # From memory that is not pinned, the driver may wait for the GPU before it copies.
        if self._device.type == "cuda":
            tensor = pinned(tensor)
        return tensor.to(self._device, non_blocking=True)

    def _copy_aside(self, tensor: torch.Tensor) -> torch.Tensor:
        """The host is ahead of the GPU, since no step waits for it. So this copy runs while the last step still does.

        Nothing is loaded early for that, and the random numbers are drawn in the same order as without it.
        """
        if not _can_be_pinned(tensor):
            return self._copy(tensor)
        assert self._stream
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            moved = self._copy(tensor)
        computing.wait_stream(self._stream)
        moved.record_stream(computing)  # Or the next copy could be given this memory while the step still reads it.
        return moved


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    if not _can_be_pinned(tensor):
        return tensor
    # Pinning keeps strides, and fails on an expanded tensor's.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def _can_be_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad


def fitting_workers(wanted: int, batch: Any, processes: int, prefetch: int = 2) -> int:
    """How many of `wanted` workers have room, if their batches are like `batch`."""
    size = count_bytes(batch)
    if not size or not _SHARED.is_dir():
        return wanted
    free = shutil.disk_usage(_SHARED).free
    # Beside those that are prefetched, one batch is in use and one is on its way out.
    fit = max(0, (int(free / processes / (size * _MARGIN)) - 2) // prefetch)
    if fit < wanted:
        console.say(
            f"/dev/shm has {free >> 20} MB free and a batch takes {size / 2**20:.1f} MB, so data loads with {fit} "
            f"worker processes, not {wanted}. For more, raise it: docker run --shm-size 8g."
        )
    return min(wanted, fit)
