"""A dataset whose batch is one index operation, with no work for each sample."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from wellcar.base.machine import memory_limit


class Arrays:
    """Named arrays with a row for each sample. A batch is a dict of tensors with the same names.

    They may be memory-mapped: they move to the device if they fit, and are read in place if not.
    `rows`, as positions or as a mask, picks a subset without copying.
    """

    def __init__(self, columns: Mapping[str, Any], rows: npt.ArrayLike | None = None) -> None:
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"Arrays needs columns of one length, but got {lengths}.")
        # A pandas column would be indexed by its labels, not by position.
        self.columns = {
            name: column if isinstance(column, torch.Tensor | np.ndarray) else np.asarray(column)
            for name, column in columns.items()
        }
        self.rows = None if rows is None else _positions(np.asarray(rows), max(lengths.values()))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())) if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: column[0] for name, column in self.take(torch.tensor([index])).items()}

    def take(self, indices: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.rows is not None:
            indices = torch.from_numpy(self.rows[indices.numpy()])
        return {name: _take(column, indices) for name, column in self.columns.items()}

    def resident(self, device: torch.device, processes: int) -> "Arrays | None":
        """A copy on the device, if that leaves most of the memory free."""
        size = sum(column.nbytes // max(1, len(column)) for column in self.columns.values()) * len(self)
        room = memory_limit() // processes
        if device.type == "cuda":
            room = min(room, torch.cuda.mem_get_info(device)[0])
        if size > room // 8:
            return None
        rows = torch.arange(len(self)) if self.rows is None else torch.from_numpy(self.rows)
        return Arrays({name: _take(column, rows).to(device) for name, column in self.columns.items()})


def _positions(rows: npt.NDArray[Any], length: int) -> npt.NDArray[np.int64]:
    if rows.dtype == bool and len(rows) != length:
        raise ValueError(f"Arrays has {length} rows, but its mask has {len(rows)}.")
    return np.flatnonzero(rows) if rows.dtype == bool else np.require(rows, np.int64, ["C", "W"])


def _take(column: Any, indices: torch.Tensor) -> torch.Tensor:
    if isinstance(column, torch.Tensor):
        return column.index_select(0, indices.to(column.device))
    # `take` is the faster, but would first copy the whole of an array that is not contiguous.
    rows, plain = indices.numpy(), column.flags.c_contiguous and column.flags.aligned
    return torch.from_numpy(np.asarray(column.take(rows, 0) if plain else column[rows]))
