"""The tabular task's network: an MLP over piecewise-linear encodings of numbers, and embeddings of categories.

The encoding is from Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical Features in Tabular Deep Learning".
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from wellcar.tasks.tabular.features import Category, Number

_EMBEDDING = 8
_FARTHEST = 8.0
_PEAK = 3.0
_UNDATED = 0.5
# Beyond training's dates, the time fades away over this share of their range.
_FADE = 0.1


class TabularNetwork(nn.Module):
    owner: torch.Tensor
    middle: torch.Tensor
    width: torch.Tensor
    peak_owner: torch.Tensor
    peak_low: torch.Tensor
    peak_high: torch.Tensor
    gaps: torch.Tensor
    limits: torch.Tensor
    known: torch.Tensor
    source: torch.Tensor
    all_missing: torch.Tensor

    def __init__(
        self,
        numbers: Sequence[Number],
        categories: Sequence[Category],
        hidden: Sequence[int],
        dropout: float,
        outputs: int,
    ) -> None:
        super().__init__()
        pieces = [
            (index, low, high)
            for index, number in enumerate(numbers)
            if len(number["edges"]) > 2
            for low, high in pairwise(number["edges"])
        ]
        peaks = [(index, *one["edges"][peak : peak + 2]) for index, one in enumerate(numbers) for peak in one["peaks"]]
        gaps = [index for index, number in enumerate(numbers) if number["gaps"]]
        constants = {
            "owner": torch.tensor([index for index, _, _ in pieces], dtype=torch.int64),
            "middle": torch.tensor([(low + high) / 2 for _, low, high in pieces]),
            "width": torch.tensor([high - low for _, low, high in pieces]),
            "peak_owner": torch.tensor([index for index, _, _ in peaks], dtype=torch.int64),
            "peak_low": torch.tensor([low for _, low, _ in peaks]),
            "peak_high": torch.tensor([high for _, _, high in peaks]),
            "gaps": torch.tensor(gaps, dtype=torch.int64),
            "limits": torch.tensor([one.get("limits", (-math.inf, math.inf)) for one in numbers], dtype=torch.float32),
            "known": torch.tensor([one.get("known", (-math.inf, math.inf)) for one in numbers], dtype=torch.float32),
        }
        # Which number each input is made from.
        constants["source"] = torch.cat(
            [torch.arange(len(numbers)), *(constants[name] for name in ("owner", "peak_owner", "gaps"))]
        )
        self.dated = any("limits" in number or "known" in number for number in numbers)
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)
        all_missing = torch.cat(self._encoded(torch.full((1, len(numbers)), math.nan)), 1)
        self.register_buffer("all_missing", all_missing, persistent=False)
        self.embedding = None
        if categories:
            # Row 0, for a value that training did not see, stays zero.
            self.embedding = nn.Embedding(1 + sum(len(one["values"]) for one in categories), _EMBEDDING, padding_idx=0)
            self.embedding.weight.data.mul_(0.3)
        widths = [len(self.source) + _EMBEDDING * len(categories), *hidden]
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(dropout))]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        inputs = [self._with_dates_in_range(numbers)] if self.dated else self._encoded(numbers)
        if self.embedding is not None:
            inputs.append(self.embedding(categories).flatten(1))
        output: torch.Tensor = self.layers(torch.cat(inputs, 1))
        return output

    def _encoded(self, numbers: torch.Tensor) -> list[torch.Tensor]:
        values = numbers.nan_to_num()
        # The plain value goes on rising where the pieces end.
        inputs = [values.clamp(-_FARTHEST, _FARTHEST)]
        if len(self.owner):
            inputs.append(values.index_select(1, self.owner).sub_(self.middle).div_(self.width).clamp_(-0.5, 0.5))
        if len(self.peak_owner):
            picked = numbers.index_select(1, self.peak_owner)
            inputs.append(((picked >= self.peak_low) & (picked < self.peak_high)) * _PEAK)
        if len(self.gaps):
            inputs.append(numbers.index_select(1, self.gaps).isnan().to(values.dtype))
        return inputs

    def _with_dates_in_range(self, numbers: torch.Tensor) -> torch.Tensor:
        """Training hides the time from some rows, so that the network also learns to do without it."""
        low, high = self.known.unbind(1)
        nearest = numbers.clamp(low, high)
        faded = ((numbers - nearest).abs() / (_FADE * (high - low))).nan_to_num().clamp(max=1)
        if self.training:
            faded = faded.masked_fill(low.isfinite() & (torch.rand_like(numbers[:, :1]) < _UNDATED), 1)
        shown = torch.cat(self._encoded(nearest.clamp(*self.limits.unbind(1))), 1)
        return shown.lerp(self.all_missing, faded.index_select(1, self.source))
