"""Choose the rows to hold out when a job has no validation channel."""

from typing import Any

import numpy as np
import numpy.typing as npt

from wellcar.base.errors import UserError


def hold_out(
    rows: int,
    *,
    seed: int,
    fraction: float | None = None,
    labels: npt.ArrayLike | None = None,
    times: npt.ArrayLike | None = None,
    groups: npt.ArrayLike | None = None,
) -> npt.NDArray[np.bool_]:
    """True for each validation row: the latest by `times`, whole `groups`, or else a like share of each label."""
    if fraction == 0 or rows < 2:
        return np.zeros(rows, bool)
    wanted = min(rows / 5, max(2000, rows / 10), 100_000) if fraction is None else rows * fraction
    count = min(rows - 1, max(1, round(wanted)))
    # NumPy promises that this generator's numbers never change, so a job resumes across an upgrade.
    random = np.random.RandomState(seed)
    if times is not None:
        return _latest(np.asarray(times), count)
    if groups is not None:
        return _whole_groups(np.asarray(groups), count, random)
    return _stratified(np.zeros(rows, np.int8) if labels is None else np.asarray(labels), count, random)


def _latest(times: npt.NDArray[Any], count: int) -> npt.NDArray[np.bool_]:
    """Rows of one moment stay on one side."""
    start = np.partition(times, -count)[-count]
    sides = [held for held in (times >= start, times > start) if held.any() and not held.all()]
    if not sides:
        raise UserError("Every row has the same value in time_column, so none is later. Give another column.")
    return np.asarray(min(sides, key=lambda held: abs(int(held.sum()) - count)))


def _whole_groups(groups: npt.NDArray[Any], count: int, random: np.random.RandomState) -> npt.NDArray[np.bool_]:
    names, sizes = np.unique(groups, return_counts=True)
    if len(names) < 2:
        raise UserError("Every row has the same value in group_column, so no group can be held out. Give another.")
    order = random.permutation(len(names))
    # A group that is far larger than the validation set belongs in training.
    order = order[np.argsort(sizes[order] > 2 * count, kind="stable")]
    taken = 1 + np.abs(np.cumsum(sizes[order])[:-1] - count).argmin()
    return np.isin(groups, names[order[:taken]])


def _stratified(labels: npt.NDArray[Any], count: int, random: np.random.RandomState) -> npt.NDArray[np.bool_]:
    """A class keeps at least one row for training, and gives one if it has four or more."""
    held = np.zeros(len(labels), bool)
    order = np.argsort(labels, kind="stable")
    ordered = labels[order]
    given = seen = 0
    for members in np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1):
        seen += len(members)
        share = min(len(members) - 1, max(int(len(members) >= 4), round(seen * count / len(labels)) - given))
        random.shuffle(members)
        held[members[:share]] = True
        given += share
    return held
