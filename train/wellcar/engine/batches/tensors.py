"""Batches of torch's TensorDataset by one index operation each. They equal those that `default_collate` joins."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset


def is_plain_tensors(dataset: Any) -> bool:
    """Whether it is a TensorDataset, or a part of one as `random_split` gives. A subclass may change its samples."""
    if type(dataset) is Subset:
        numbers = isinstance(dataset.indices, list | range) and all(type(one) is int for one in dataset.indices[:1])
        return numbers and is_plain_tensors(dataset.dataset)
    return type(dataset) is TensorDataset


def take_rows(dataset: Any, indices: Sequence[int]) -> list[torch.Tensor]:
    if type(dataset) is Subset:
        return take_rows(dataset.dataset, [dataset.indices[index] for index in indices])
    rows = torch.as_tensor(indices)
    # Indexing keeps the layout of a permuted tensor, on which a model's `view` would fail.
    return [tensor[rows].contiguous() for tensor in dataset.tensors]
