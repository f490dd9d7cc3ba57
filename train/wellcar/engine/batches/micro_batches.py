"""Cut the batches of a user's loader into micro-batches, or refuse."""

import itertools
from typing import Any

import torch
from torch.utils.data import default_collate

from wellcar.base.errors import UserError
from wellcar.engine import randomness
from wellcar.engine.batches.dataset import MicroBatch
from wellcar.engine.batches.rows import NoRows, Rows, count_samples
from wellcar.engine.batches.samplers import first_samples, is_torch_loader
from wellcar.engine.nests import parts_of, tensors_in


class MicroBatcher:
    def __init__(self, name: str, loader: Any, limit: int | None) -> None:
        self._name, self._loader, self._limit = name, loader, limit
        self._collate = getattr(loader, "collate_fn", None)
        self.by_torch = is_torch_loader(loader) and self._collate is default_collate
        """Whether torch's own function collates, which gives every tensor a row for each sample."""
        self.rows = Rows("batch", self.by_torch)
        self._probed = False

    def __call__(self, batch: Any, size: int) -> list[MicroBatch]:
        if not self._limit or size <= self._limit:
            return [MicroBatch(batch, size)]
        try:
            # As many steps of time as samples, or as many channels, would hide which axis is which.
            if not (self._probed or self.by_torch) and _is_square(batch, size):
                self._probe(size)
            return list(itertools.starmap(MicroBatch, self.rows.split(batch, size, self._limit)))
        except NoRows as fault:
            raise UserError(
                f"micro_batch_size cannot split the {self._name} loader's batches: {fault}. Give every part of a "
                "batch its samples on the first axis, or leave micro_batch_size out and lower the loader's batch_size."
            ) from None

    def _probe(self, size: int) -> None:
        """Learn the layout from batches of other sizes."""
        self._probed = True
        for count in {2, 3} - {size}:
            if self._collate is None or len(samples := first_samples(self._loader, 8)[:count]) < count:
                return
            try:
                with randomness.aside(0):
                    batch = self._collate(samples)
            except Exception:
                return  # It may need a whole batch.
            if not _is_square(batch, count):
                self.rows.cut(batch, count_samples(batch, count), 0, 1)


def _is_square(nest: Any, size: int) -> bool:
    """Whether two axes or lists, one inside the other, both have this length."""
    if isinstance(nest, torch.Tensor):
        return nest.shape[:2] == (size, size)
    for part in (parts_of(nest) or {}).values():
        is_list = isinstance(part, list | tuple) and len(part) == size and bool(tensors_in(part))
        if (is_list and all(one.shape[:1] == (size,) for one in tensors_in(part))) or _is_square(part, size):
            return True
    return False
