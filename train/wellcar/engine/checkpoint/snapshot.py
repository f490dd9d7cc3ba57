"""Copy training state to the CPU, whole, as values that load with `weights_only`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from wellcar.base.errors import Diverged, UserError

_PLAIN = (str, bytes, bool, int, float, complex, type(None), torch.dtype, torch.device, torch.Size)


class Snapshot:
    """Keeps its buffers from one `take` to the next: fresh memory costs more than the copy does."""

    def __init__(self, keep: bool, pinned: bool = False) -> None:
        """Ranks that do not `keep` the state still take part in gathering sharded tensors."""
        self._keep, self._pinned = keep, pinned
        self._buffers: dict[tuple[Any, ...], torch.Tensor] = {}

    def take(self, state: Mapping[str, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = self._copy(state, (), {})
        return copy

    def _copy(self, value: Any, path: tuple[Any, ...], tied: dict[Any, torch.Tensor]) -> Any:
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value.detach(), path, tied)
        if isinstance(value, Mapping):
            # A key that is a numpy number would be saved, and then refused by the load.
            return {self._copy(key, path, tied): self._copy(item, (*path, key), tied) for key, item in value.items()}
        if type(value) in _PLAIN:
            return value
        if isinstance(value, list | tuple | set):
            kind = list if isinstance(value, list) else set if isinstance(value, set) else tuple
            return kind(self._copy(item, (*path, index), tied) for index, item in enumerate(value))
        if isinstance(value, np.generic):
            return value.item()
        raise UserError(
            f"A checkpoint cannot hold the {type(value).__name__} at {'.'.join(map(str, path))}. "
            "Return only tensors, numbers, text, lists and dicts from state_dict()."
        )

    def _copy_tensor(self, tensor: Any, path: tuple[Any, ...], tied: dict[Any, torch.Tensor]) -> torch.Tensor | None:
        sharded = hasattr(tensor, "full_tensor")
        whole: torch.Tensor = tensor.full_tensor() if sharded else tensor
        if not self._keep:
            return None
        if whole.is_sparse:
            return whole.to("cpu", copy=True)
        # Tied weights are stored once.
        key = path if sharded else (whole.device, whole.data_ptr(), whole.shape, whole.stride(), whole.dtype)
        if key not in tied:
            buffer = self._buffers.get(path)
            if buffer is None or (buffer.shape, buffer.dtype) != (whole.shape, whole.dtype):
                buffer = self._buffers[path] = torch.empty(whole.shape, dtype=whole.dtype, pin_memory=self._pinned)
            tied[key] = buffer.copy_(whole)
        return tied[key]


def check_finite(weights: Mapping[str, Any], parameters: Collection[str], step: int) -> None:
    """A finite loss can still give a gradient that is not. Buffers are exempt: masks hold infinities."""
    for name in parameters:
        if name in weights and not torch.isfinite(weights[name]).all():
            raise Diverged(f"The weights in {name} are NaN or infinite at step {step}, so they were not saved.")
