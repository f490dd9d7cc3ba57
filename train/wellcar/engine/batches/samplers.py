"""What a user's loader is made of, and the conventions between its dataset, its samplers and the ranks."""

import copy
import inspect
import itertools
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from wellcar.base import console
from wellcar.engine import randomness
from wellcar.engine.batches.overlap import digest
from wellcar.engine.batches.rows import count_samples
from wellcar.engine.distributed.world import World

_UNSPLIT = (SequentialSampler, RandomSampler, SubsetRandomSampler)
_TRUE_TO_LENGTH = (*_UNSPLIT, WeightedRandomSampler, DistributedSampler, list, range)
_WRAPPED = ("sampler", "batch_sampler", "dataset", "datasets")

Sizes = list[tuple[int, int]]
"""Of an epoch's batches in order: each size, with how many batches in a row have it."""


def samplers(loader: Any) -> list[Any]:
    batcher = getattr(loader, "batch_sampler", None)
    parts = (getattr(loader, "sampler", None), batcher, getattr(batcher, "sampler", None))
    return [part for part in parts if part is not None]


def inner_parts(loader: Any) -> list[Any]:
    """Its dataset, and the samplers and datasets that others wrap, with the outer ones first."""
    outer = [loader, *samplers(loader)]
    found = {id(part): part for part in outer}
    known = len(found)
    while outer:
        for name, value in getattr(outer.pop(0), "__dict__", {}).items():
            # A long list is the data itself.
            several = isinstance(value, list | tuple) and (name == "datasets" or len(value) <= 64)
            for part in value if several else [value]:
                is_part = isinstance(part, Sampler | Dataset | DataLoader) or name in _WRAPPED
                if is_part and id(part) not in found and hasattr(part, "__dict__"):
                    found[id(part)] = part
                    outer.append(part)
    return list(found.values())[known:]


def first_samples(loader: Any, count: int) -> list[Any]:
    """Samples spread over a map-style dataset. They use fixed random numbers, and leave the job's as they were."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or dataset is None:
        return []
    with randomness.aside(0):
        try:
            return [dataset[index] for index in range(0, len(dataset), -(-len(dataset) // count) or 1)]
        except (KeyError, TypeError, NotImplementedError):
            return []  # The dataset takes keys other than integers, which only its sampler knows.


def can_call(part: Any, method: str, *arguments: Any) -> bool:
    try:
        inspect.signature(getattr(part, method)).bind(*arguments)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def from_torchdata(part: Any, name: str = "StatefulDataLoader") -> bool:
    return any(kind.__name__ == name for kind in type(part).__mro__)


def is_torch_loader(loader: Any) -> bool:
    """Whether it makes its batches as a DataLoader does, from the attributes that one has."""
    return isinstance(loader, DataLoader) and (type(loader).__iter__ is DataLoader.__iter__ or from_torchdata(loader))


def with_attributes(original: Any, **changes: Any) -> Any:
    """A copy. A DataLoader refuses to have some of its attributes set."""
    changed = copy.copy(original)
    vars(changed).update(changes)
    return changed


def known_sizes(loader: Any) -> Sizes | None:
    """None if only loading can tell. The `len` of a stream or of a user's sampler may be an estimate."""
    if isinstance(loader, list | tuple):
        return [(size, len(list(run))) for size, run in itertools.groupby(map(count_samples, loader))]
    if not is_torch_loader(loader) or not _batches_evenly(loader.batch_sampler):
        return None
    batcher = loader.batch_sampler
    if not any(type(batcher.sampler).__iter__ is kind.__iter__ for kind in _TRUE_TO_LENGTH):
        return None
    whole, rest = divmod(len(batcher.sampler), batcher.batch_size)
    return [(batcher.batch_size, whole), *([(rest, 1)] if rest and not batcher.drop_last else [])]


def each_sample_once(loader: Any) -> Any:
    """A DistributedSampler repeats or drops samples so that all ranks get equally many. This copy does neither."""
    sampler = _distributed_sampler(loader)
    if sampler is None or sampler.total_size == (size := _length(sampler.dataset)) or size is None:
        return loader
    follows = type(sampler).__iter__ is DistributedSampler.__iter__
    reachable = is_torch_loader(loader) and any(part is sampler for part in samplers(loader))
    if not (reachable and (follows or from_torchdata(sampler, "StatefulDistributedSampler"))):
        console.warn(
            f"The validation loader's {type(sampler).__name__} deals out {sampler.total_size} samples of {size}, so "
            "the scores do not count each once. Give the loader torch's own DistributedSampler."
        )
        return loader
    own = len(range(sampler.rank, size, sampler.num_replicas))
    exact = with_attributes(sampler, drop_last=False, total_size=size, num_samples=own)

    def replaced(part: Any) -> Any:
        if getattr(part, "sampler", None) is sampler:
            return with_attributes(part, sampler=exact)
        return exact if part is sampler else part

    return with_attributes(loader, sampler=replaced(loader.sampler), batch_sampler=replaced(loader.batch_sampler))


def warn_of_dropped(loader: Any, world: World) -> None:
    """Every rank must call this. The last batch is not put back, since a network may need whole ones."""
    batcher, dropped = getattr(loader, "batch_sampler", None), 0
    if isinstance(batcher, BatchSampler) and batcher.drop_last:
        size = _length(loader.dataset if isinstance(loader.dataset, IterableDataset) else batcher.sampler)
        dropped = -1 if size is None else size % batcher.batch_size
    counts = world.everyones(dropped)
    if any(counts):
        what = "may leave out some" if min(counts) < 0 else f"leaves out {sum(counts)}"
        console.warn(f"The validation loader has drop_last=True, so scoring {what} of its samples.")


def check_split(name: str, loader: Any, world: World) -> bool:
    """Warn if the ranks' loaders do not share out the data. False if only their batches can tell.

    Every rank must call this.
    """
    sampler = _distributed_sampler(loader)
    deals = world.everyones(None if sampler is None else (sampler.num_replicas, sampler.rank, sampler.seed))
    if all(deals):
        _check_deals(name, deals, bool(sampler and sampler.shuffle))
        return True
    if world.size == 1:
        return True
    order = samplers(loader)[-1] if samplers(loader) else None
    unsplit = type(order) in _UNSPLIT or from_torchdata(order, "RandomSampler")
    data = [len(order), getattr(order, "indices", None), first_samples(loader, 4)] if unsplit and order else None
    return warn_if_alike(name, data if data and data[-1] else None, world)


def warn_if_alike(name: str, data: Any, world: World) -> bool:
    """Every rank must call this. `data` may be None."""
    digests = world.everyones(None if data is None else digest(data))
    if alike := world.size > 1 and len(set(digests)) == 1 and digests[0] is not None:
        console.warn(
            f"All {world.size} ranks load the same {name} data, so each sample counts {world.size} times. "
            "Give the loader a DistributedSampler, or split its dataset by rank."
        )
    return alike


def _check_deals(name: str, deals: list[tuple[int, int, int]], shuffled: bool) -> None:
    replicas, ranks, seeds = zip(*deals, strict=True)
    if set(replicas) != {len(deals)} or len(set(ranks)) < len(deals):
        console.warn(
            f"This job has {len(deals)} rank{'s' * (len(deals) > 1)}, but the {name} loader's DistributedSampler has "
            f"num_replicas={replicas[0]} and rank={' and '.join(map(str, ranks))}. So samples are left out or "
            "repeated. Give it WORLD_SIZE and RANK."
        )
    elif shuffled and len(set(seeds)) > 1:
        console.warn(
            f"The {name} loader's DistributedSampler has another seed on each rank, so samples are left out and "
            "repeated. Give it the same seed everywhere."
        )


def _distributed_sampler(loader: Any) -> DistributedSampler[Any] | None:
    parts = (*samplers(loader), *inner_parts(loader))
    return next((part for part in parts if isinstance(part, DistributedSampler) and hasattr(part, "seed")), None)


def _batches_evenly(batcher: Any) -> bool:
    return type(batcher).__name__ == "BatchSampler" and type(batcher).__module__.startswith(("torch.", "torchdata."))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None
