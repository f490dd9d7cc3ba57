"""Histograms of gradients and weights, written to the journal for the trackers that show them."""

from dataclasses import dataclass
from typing import Any

import torch

from wellcar.engine.task import Callback, Run
from wellcar.journal.writer import Journal
from wellcar.settings.schema import TrackingSettings

_BINS = 64
# Counting takes some 30 bytes a value, which a full GPU cannot spare for a whole embedding.
_AT_ONCE = 1 << 20


def histogram_callbacks(settings: TrackingSettings, journal: Journal) -> list[Callback]:
    return (
        []
        if settings.wandb_watch == "none"
        else [_Histograms(journal, settings.wandb_watch, settings.wandb_watch_every)]
    )


@dataclass
class _Histograms(Callback):
    journal: Journal
    what: str
    every: int

    def on_step(self, run: Run) -> None:
        if run.step % self.every:
            return
        values = {}
        for name, parameter in run.model.named_parameters():
            if self.what != "weights" and parameter.grad is not None:
                values[f"gradients/{name}"] = _histogram(parameter.grad)
            if self.what != "gradients":
                values[f"parameters/{name}"] = _histogram(parameter)
        self.journal.append("histograms", step=run.step, values={name: item for name, item in values.items() if item})


def _histogram(tensor: torch.Tensor) -> dict[str, Any] | None:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()  # Only rank 0 is here, so a sharded tensor cannot be gathered.
    micro_batches = (tensor.coalesce().values() if tensor.is_sparse else tensor).flatten().split(_AT_ONCE)
    bounds = [float(bound) for values in map(_finite, micro_batches) if len(values) for bound in values.aminmax()]
    if not bounds:
        return None
    low, high = min(bounds), max(bounds)
    if low == high:
        low, high = low - 0.5, high + 0.5
    counts = torch.zeros(_BINS, dtype=torch.long)
    for values in map(_finite, micro_batches):
        bins = ((values - low) * (_BINS / ((high - low) or 1))).long().clamp_(0, _BINS - 1)
        # Unlike histc, bincount is allowed on a GPU when deterministic algorithms are asked for.
        counts += bins.bincount(minlength=_BINS).cpu()
    return {"counts": counts.tolist(), "low": low, "high": high}


def _finite(values: torch.Tensor) -> torch.Tensor:
    values = (values.cpu() if values.is_mps else values).double()  # Apple's GPUs have no doubles.
    return values[values.isfinite()]
