"""What the report says of a tabular model: how much each column matters to it, and the rows that it gets most wrong."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from wellcar.engine.review import Scored
from wellcar.journal import sections
from wellcar.journal.sections import Section
from wellcar.tasks import review
from wellcar.tasks.tabular.features import columns_of

_ROWS = 2000
_SECONDS = 20
_MOST_BARS = 20
_SHOWN_COLUMNS = 8


def review_table(state: Mapping[str, Any], threshold: float | None, scored: Scored) -> Iterator[Section]:
    if scored.output is None:
        return
    harm = _importance(state, scored.model, scored) if scored.model else {}
    columns = sorted(state["kinds"], key=lambda name: -harm.get(name, 0))
    show = partial(_show, state, scored.dataset, columns[:_SHOWN_COLUMNS])
    if harm:
        what = "cross-entropy" if state["classes"] else "RMSE"
        note = f"How much the {what} rises when one column is shuffled. Columns that tell the same thing share it."
        if len(harm) < len(columns):
            note += f" There was time for only {len(harm):,} of the {len(columns):,} columns."
        bars = sorted(harm.items(), key=lambda bar: -bar[1])[:_MOST_BARS]
        yield sections.bars(f"Permutation importance: {scored.name}", bars, note)
    if state["classes"]:
        yield from review.of_classes(state, threshold, scored, show)
    else:
        yield from review.of_quantity(state["data"]["target_mean"], scored, show)


def _importance(state: Mapping[str, Any], model: nn.Module, scored: Scored) -> dict[str, float]:
    device, count = next(model.parameters()).device, len(scored.dataset)
    rows = np.sort(np.random.default_rng(0).choice(count, min(count, _ROWS), replace=False))
    # Few rows are shuffled several times over.
    batch = {name: part.to(device) for name, part in _take(scored.dataset, np.tile(rows, _ROWS // len(rows))).items()}
    shuffled = torch.randperm(len(batch["target"])).to(device)

    def error() -> float:
        output = model.forward(batch["numbers"], batch["categories"]).float()  # Calling it could compile it again.
        if state["classes"]:
            return functional.cross_entropy(output, batch["target"].long()).item()
        return functional.mse_loss(output.squeeze(1), batch["target"]).sqrt().item() * float(state["target_scale"])

    harm, usual, until = dict[str, float](), error(), time.monotonic() + _SECONDS
    for name, places in _places(state).items():
        if time.monotonic() > until or not scored.go_on():
            break
        kept = {kind: batch[kind][:, at] for kind, at in places.items()}
        for kind, at in places.items():
            batch[kind][:, at] = kept[kind][shuffled]
        harm[name] = error() - usual
        for kind, at in places.items():
            batch[kind][:, at] = kept[kind]
    return harm


def _take(dataset: Any, rows: Any) -> dict[str, torch.Tensor]:
    batch: dict[str, torch.Tensor] = dataset.take(torch.as_tensor(rows))
    return batch


def _places(state: Mapping[str, Any]) -> dict[str, dict[str, list[int]]]:
    """Where each column is in the network's two inputs. A date has several places."""
    places: dict[str, dict[str, list[int]]] = {name: {} for name in state["kinds"]}
    for kind in ("numbers", "categories"):
        for index, feature in enumerate(state[kind]):
            for name in columns_of(feature):
                places[name].setdefault(kind, []).append(index)
    return places


def _show(
    state: Mapping[str, Any], dataset: Any, columns: list[str], rows: Sequence[int]
) -> tuple[list[str], list[list[str]]]:
    """The values as the model saw them, since the files are not read again."""
    batch, cells = _take(dataset, list(rows)), dict[str, list[str]]()
    for number, scaled in zip(state["numbers"], batch["numbers"].double().T.numpy(), strict=True):
        if number["column"] in columns and number["part"] in (None, "time"):
            cells[number["column"]] = [_written(number, value) for value in scaled]
    names = ["(rare or new)", *(value for category in state["categories"] for value in category["values"])]
    for category, codes in zip(state["categories"], batch["categories"].T.tolist(), strict=True):
        cells[category["column"]] = [names[code] for code in codes]
    shown = [name for name in columns if name in cells]
    return shown, [[cells[name][index] for name in shown] for index in range(len(rows))]


def _written(number: Mapping[str, Any], scaled: float) -> str:
    if np.isnan(scaled):
        return ""
    value = scaled * number["scale"] + number["center"]
    if number["part"]:
        with contextlib.suppress(OverflowError, ValueError):
            return (
                datetime.fromtimestamp(round(value / 600) * 600, UTC).strftime("%Y-%m-%d %H:%M").removesuffix(" 00:00")
            )
    # Scaling has kept about six digits of the distance from the centre.
    digits = 5 - int(np.floor(np.log10(abs(value - number["center"]) + number["scale"])))
    return f"{round(value, digits) + 0.0:.12g}"
