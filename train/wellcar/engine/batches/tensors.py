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
    # torch joins samples of four axes or more in a layout that depends on their own.
    return type(dataset) is TensorDataset and all(one.dim() <= 4 and not one.is_nested for one in dataset.tensors)


def take_rows(dataset: Any, indices: Sequence[int]) -> list[torch.Tensor]:
    if type(dataset) is Subset:
        return take_rows(dataset.dataset, [dataset.indices[index] for index in indices])
    rows = torch.as_tensor(indices)
    # Indexing keeps the layout of a permuted tensor, on which a model's `view` would fail. So does
    # `contiguous`, for an image of one channel.
    return [tensor[rows].flatten().view(len(rows), *tensor.shape[1:]) for tensor in dataset.tensors]
