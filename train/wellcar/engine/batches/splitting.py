"""Find out whether a stream splits itself among ranks and data workers, and go on checking that it does as it began."""

import contextlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.engine.batches.cutting import Split, in_workers, is_loader, sample_digests
from wellcar.engine.batches.overlap import Digests, digest, find_overlap
from wellcar.engine.batches.reader import Reader
from wellcar.engine.batches.transfer import fitting_workers
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import map_tensors

_FEWEST_SAMPLES, _FEWEST_BATCHES = 32, 4
_DECLARED = "wellcar_split_by"
_DECLARE = f'give the dataset an attribute {_DECLARED}, which is ("rank", "worker"), one of those in a tuple, or ()'


class Look(NamedTuple):
    """At the first items of one process."""

    digests: list[int | None]
    fields: dict[Any, int | None]
    """A digest for each field whose value varies from one sample to the next."""
    samples: bytes | None


def find_split(reader: Reader, epoch: int, workers: int, share: int, world: World) -> tuple[Split, bytes | None]:
    """Also returns this rank's first samples, pickled. Every rank must call this."""
    name, dataset = reader.name, reader.dataset
    if is_loader(dataset):
        _check_loader(reader, epoch)
    count = _FEWEST_BATCHES if is_loader(dataset) else max(_FEWEST_SAMPLES, share)
    looker = _Looker(reader, epoch, count)
    looks = list(in_workers(looker, reader, epoch, workers, pin=False) if workers else looker)
    samples = next((look.samples for look in looks if look.samples), None)
    fitting = (
        fitting_workers(workers, pickle.loads(samples)[:share], world.local_size) if workers and samples else workers
    )
    if (fitting := min(world.everyones(fitting))) < workers:
        return find_split(reader, epoch, fitting, share, world)
    table = world.everyones([look.digests for look in looks])
    if (declared := declared_split(dataset)) is not None:
        split = Split("rank" in declared and world.size > 1, "worker" in declared and workers > 1, workers)
    else:
        by_worker = any(digests != row[0] for row in table for digests in row)
        split = Split(any(row != table[0] for row in table), by_worker, workers)
        readers = [digests for row in table for digests in row]
        if len(readers) > 1 and any(None in digests for digests in readers):
            raise UserError(
                f"The samples of the {name} stream cannot be pickled, so wellcar cannot tell whether each process "
                f"reads a part of its own. To say by what it splits itself, {_DECLARE}."
            )
        rows = table if split.by_rank else table[:1]
        check_apart(name, [digests for row in rows for digests in (row if by_worker else row[:1])], warn=False)
        _warn_of_equal_fields(name, world.everyones([look.fields for look in looks]), split)
    _describe(name, split, world)
    return split, samples


def first_of_any_rank(samples: bytes | None, world: World) -> bytes | None:
    """The same on every rank. Rank 0's stream may be empty."""
    holders = [rank for rank, has in enumerate(world.everyones(bool(samples))) if has]
    found = world.everyones(samples if holders[:1] == [world.rank] else None)
    return next(filter(None, found), None)


def declared_split(dataset: Any) -> set[str] | None:
    declared = getattr(dataset, _DECLARED, None)
    if declared is None and is_loader(dataset):
        declared = getattr(dataset.dataset, _DECLARED, None)
    if declared is None:
        return None
    if not isinstance(declared, tuple | list | set) or not set(declared) <= {"rank", "worker"}:
        raise UserError(f'{_DECLARED} must be ("rank", "worker"), ("rank",), ("worker",) or (), not {declared!r}.')
    return set(declared)


def check_apart(name: str, readers: list[Digests], warn: bool) -> bool:
    """Of processes that each read a stream of their own. Returns whether it has warned."""
    shared, serious = find_overlap(readers)
    found = (
        f"The processes read the {name} stream differently, yet {shared:,} of the first "
        f"{sum(map(len, readers)):,} samples came to more than one. Split it by rank and by worker before it is "
        f"shuffled, or shuffle it with one seed everywhere. If the data has these duplicates, {_DECLARE}."
    )
    if serious:
        raise UserError(found)
    if shared and warn:
        console.warn(found)
    return bool(shared and warn)


def check_alike(name: str, checks: Sequence[Any]) -> None:
    """Of ranks that are each to keep their share of one stream."""
    if any(check != checks[0] for check in checks):
        raise UserError(
            f"The {name} stream began alike on every rank, so each kept only its share of it, but now it differs. "
            f"Make it the same on every rank or, if it splits itself, {_DECLARE}."
        )


@dataclass(frozen=True)
class _Looker(IterableDataset[Look]):
    reader: Reader
    epoch: int
    count: int

    def __iter__(self) -> Iterator[Look]:
        items, samples = self.reader.peek(self.epoch, self.count), None
        if items and not is_loader(self.reader.dataset):
            with contextlib.suppress(Exception):  # Pickling runs the samples' own code.
                # A view would be pickled with all the memory that it is a part of.
                samples = pickle.dumps(map_tensors(items, torch.clone))
        yield Look(sample_digests(self.reader.dataset, items), _varied_fields(items), samples)


def _varied_fields(samples: list[Any]) -> dict[Any, int | None]:
    columns: dict[Any, list[int | None]] = {}
    for sample in samples:
        if isinstance(sample, Mapping | tuple):
            for key, value in sample.items() if isinstance(sample, Mapping) else enumerate(sample):
                columns.setdefault(key, []).append(digest(value))
    return {key: digest(column) for key, column in columns.items() if len(set(column)) > 2}


def _warn_of_equal_fields(name: str, table: list[list[dict[Any, int | None]]], split: Split) -> None:
    """One stream looks like several if each process augments it with a generator that is not seeded."""
    compared = {"rank": [row[0] for row in table] if split.by_rank else [], "worker": table[0] * split.by_worker}
    for among, readers in compared.items():
        if readers and (equal := [key for key, one in readers[0].items() if all(one == r.get(key) for r in readers)]):
            console.warn(
                f"The samples of the {name} stream differ by {among}, but their field {equal[0]!r} does not. If each "
                f"{among} reads the same samples and only changes them, they count several times. To say by what the "
                f"stream splits itself, {_DECLARE}."
            )


def _check_loader(reader: Reader, epoch: int) -> None:
    loader, name = reader.dataset, reader.name
    if loader.num_workers > 1 and isinstance(loader.dataset, IterableDataset) and declared_split(loader) is None:
        batches = reader.peek(epoch, 2)
        varied = len(set(sample_digests(loader, batches))) > 1
        if len(batches) == 2 and varied and digest(batches[0]) == digest(batches[1]):
            raise UserError(
                f"The workers of the {name} loader each give the same samples, since its dataset does not split itself "
                "by get_worker_info(). Return the dataset itself, and wellcar splits it."
            )
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, torch.utils.data.DistributedSampler) and sampler.total_size != len(loader.dataset):
        what = "leaves out" if sampler.drop_last else "repeats"
        console.warn(
            f"The DistributedSampler of the {name} loader {what} {abs(sampler.total_size - len(loader.dataset))} "
            "of its samples in each pass. Without that sampler, wellcar gives each sample to one rank."
        )


def _describe(name: str, split: Split, world: World) -> None:
    for among, count, by_itself in (("rank", world.size, split.by_rank), ("worker", split.workers, split.by_worker)):
        if count > 1 and by_itself:
            console.say(f"The {name} stream differs by {among}, so each {among} is taken to read a part of its own.")
        elif count > 1:
            console.say(f"The {name} stream is the same for every {among}, so each reads it all and keeps its share.")
