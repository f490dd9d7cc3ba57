"""A user's DataLoader as the loop's batch source. It is iterated as a plain loop would, so the weights are the same."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from wellcar.base import console
from wellcar.engine import randomness, shortcuts
from wellcar.engine.batches.adapted import Collated, adapt
from wellcar.engine.batches.dataset import MicroBatch, RankBatch
from wellcar.engine.batches.lockstep import in_step
from wellcar.engine.batches.micro_batches import MicroBatcher
from wellcar.engine.batches.overlap import digest
from wellcar.engine.batches.rows import count_samples
from wellcar.engine.batches.samplers import (
    can_call,
    check_split,
    each_sample_once,
    inner_parts,
    is_torch_loader,
    known_sizes,
    samplers,
    warn_if_alike,
    warn_of_dropped,
    with_attributes,
)
from wellcar.engine.batches.seeking import OwnState, seeded_aside
from wellcar.engine.batches.tensors import is_plain_tensors, take_rows
from wellcar.engine.batches.transfer import Transfer
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import parts_of, with_parts
from wellcar.settings.schema import Settings

_Sized = tuple[Any, int]
"""A batch, and the samples in it."""


class LoaderBatches:
    steps: int | None
    batch_size: int | None

    def __init__(
        self, loader: Iterable[Any], settings: Settings, world: World, beside: "LoaderBatches | None" = None
    ) -> None:
        """A loader that is scored is made `beside` the one that is trained on. Every rank must call this."""
        self._name, self._trains = ("validation", False) if beside else ("train", True)
        self._world, self._limit = world, settings.micro_batch_size
        self._split_is_checked = check_split(self._name, loader, world)
        if beside:
            loader = each_sample_once(loader)
            warn_of_dropped(loader, world)
        self._cut = MicroBatcher(self._name, loader, self._limit)
        self._loader: Any = adapt(loader, world, sets_epochs=self._trains)
        self._transfer, self._on_cpu = Transfer(world.device, settings.prefetch), world.device.type == "cpu"
        self.rows = self._cut.rows
        self.finish: Callable[[Any, RankBatch], RankBatch] = lambda whole, share: share
        """Has the last word on each share, and is also given this rank's batch uncut."""
        try:
            self._length: int | None = len(self._loader)
        except TypeError:
            self._length = None
        lengths = world.everyones(self._length)
        self.steps = None if None in lengths else max(lengths)
        sampler = getattr(loader, "batch_sampler", None)
        self.batch_size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
        self.epoch = self.position = 0
        # The loader and whatever orders its samples. Any of them may have a generator, or want the epoch.
        self._outer = [self._loader, *samplers(self._loader)]
        self._inner = inner_parts(self._loader) if self._trains else []
        self._own = OwnState(self._loader if self._trains else None)
        shared = beside.generators() if beside else self.generators()
        self._fixed = [(one, one.get_state()) for one in self.generators() if one not in shared]
        """Scoring takes its samples in the same order each time, so that a resumed job does too."""
        self._epoch_start: dict[str, Any] | None = None
        self._restored: dict[str, Any] | None = None
        self._taken = 0
        self._ended = self._is_random = self._looked = False

    def __iter__(self) -> Iterator[RankBatch]:
        restored, self._restored = self._restored, None
        self._taken, self._ended, self._is_random = 0, False, False
        batches = self._resume(restored) if restored else self._begin()
        if self._world.size > 1:
            return self._with_other_ranks(batches)
        return (self._share(batch, size, size) for batch, size in batches)

    def next_epoch(self) -> None:
        self.epoch, self.position, self._epoch_start = self.epoch + 1, 0, None

    def shrink(self) -> None:
        """A user's batch is split only if `micro_batch_size` asks for it."""

    def state_dict(self) -> dict[str, Any]:
        if self._restored:
            return self._restored
        state = {"epoch": self.epoch, "position": self.position, "epoch_start": self._epoch_start or self._capture()}
        is_last = self._taken == self._length and not self._ended
        if self.position and not self._is_random and (place := self._own.place(is_last)) is not None:
            generators = [generator.get_state() for generator in self.generators()]
            state["place"] = {"state": place, "workers": self._workers, "ended": self._ended, "generators": generators}
        return state | {"taken": self._taken if self.position else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.position = state["epoch"], state["position"]
        self._epoch_start = state["epoch_start"] if self.position else {"state": None, **state["epoch_start"]}
        self._restored = state

    def generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in (*self._outer, *self._inner))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    @property
    def _workers(self) -> int:
        return getattr(self._loader, "num_workers", 0)

    def _capture(self) -> dict[str, Any]:
        generators = [generator.get_state() for generator in self.generators()]
        return {"global": randomness.capture(), "generators": generators, "state": self._own.state()}

    def _set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.generators(), states, strict=False):
            generator.set_state(state)

    def _prepare(self) -> None:
        """Put everything as it was when this epoch first started."""
        assert self._epoch_start
        randomness.restore(self._epoch_start["global"])
        self._set_generators(self._epoch_start["generators"])
        # A release that saved no state did not tell the inner parts, so an epoch that it began goes on without.
        inner = self._inner if "state" in self._epoch_start else []
        for part in (*reversed(inner), *self._outer):
            if can_call(part, "set_epoch", self.epoch):
                part.set_epoch(self.epoch)

    def _begin(self) -> Iterator[_Sized]:
        for generator, state in self._fixed:
            generator.set_state(state)
        self._epoch_start = self._capture()
        return self._sized(self._own.begin(self._prepare, lambda: _iterate(self._loader)))

    def _resume(self, saved: dict[str, Any]) -> Iterator[_Sized]:
        now, place, taken = randomness.capture(), saved.get("place"), saved.get("taken", self.position)
        has_state = self._own.part is not None
        self._own.waiting = saved["epoch_start"].get("state") if has_state else None
        if place and has_state and place["workers"] == self._workers:
            batches = self._seek(place, taken)
        else:
            batches = self._replay(taken)
        if self.position:
            randomness.restore(now)
        return batches

    def _replay(self, taken: int) -> Iterator[_Sized]:
        """Start the epoch as it first started, and load again the batches that are done.

        That costs their loading time, and is the one way to bring every worker's random state to where it was.
        """
        if self.epoch and getattr(self._loader, "persistent_workers", False):
            iter(self._loader)  # Only their first epoch draws a seed for the workers.
        batches = self._sized(self._own.begin(self._prepare, lambda: _iterate(self._loader)))
        if (found := sum(1 for _ in itertools.islice(batches, taken))) < taken:
            _warn(f"Epoch {self.epoch + 1} had given {taken} batches before the checkpoint, and now gives {found}.")
        return batches

    def _seek(self, place: dict[str, Any], taken: int) -> Iterator[_Sized]:
        own, self._taken = self._own, taken
        if place["ended"]:
            self._set_generators(place["generators"])
            self._ended, own.waiting = True, place["state"]
            return iter(())
        if own.of_sampler:
            # A sampler's state need not hold its order. So it runs again, which loads nothing.
            indices = own.begin(self._prepare, lambda: _indices(self._loader))
            for _ in itertools.islice(indices, taken):
                pass
            if own.state() != place["state"]:
                indices = own.seek(place["state"], lambda: _indices(self._loader))
            name = "sampler" if self._loader.batch_sampler is None else "batch_sampler"
            items = _iterate(with_attributes(self._loader, **{name: indices}, generator=torch.Generator()))
        else:
            self._prepare()
            items = seeded_aside(self._loader, own.seek(place["state"], lambda: iter(self._loader)))
        if not self._workers:
            self._set_generators(place["generators"])
        return self._sized(items)

    def _sized(self, items: Iterator[Any]) -> Iterator[_Sized]:
        # Once a DataLoader has a short batch, it has read its stream or its sampler to the end.
        full = (is_torch_loader(self._loader) and not self._own.of_loader and self._loader.batch_size) or 0
        looks, first = not self._looked and self._workers > 1 and not self._taken, None
        looks = looks and isinstance(getattr(self._loader, "dataset", None), IterableDataset)
        for item in items:
            batch, collated = item, None
            if type(item) is Collated:
                batch, collated, self._is_random = item.batch, item.samples, self._is_random or item.is_random
            size = _torch_size(batch) if self._cut.by_torch else count_samples(batch, collated)
            self._taken, self._ended = self._taken + 1, (collated or size) < full
            if looks and self._taken <= 2:
                before, first, self._looked = first, digest(batch), True
                if first is not None and first == before:
                    _warn(
                        f"The {self._workers} workers of the {self._name} loader give the same batches, so each sample "
                        f"counts {self._workers} times. Split its dataset by torch.utils.data.get_worker_info()."
                    )
            yield batch, size
        self._ended = True
        if self._trains and self._taken and self._length not in (None, self._taken):
            _warn(
                f"The train loader's len() is {self._length}, but it gave {self._taken} batches. All are trained on, "
                "but the schedule and the progress line go by len()."
            )
            self._length = None

    def _with_other_ranks(self, batches: Iterator[_Sized]) -> Iterator[RankBatch]:
        """Ranks that know each other's batches need not talk. Others agree on each step, until all have ended."""
        world, totals = self._world, self._known_totals()
        while True:
            batch, size = next(batches, (None, 0))
            if not self._split_is_checked:
                self._split_is_checked = True
                warn_if_alike(self._name, batch, world)
            if totals:
                if batch is None:
                    return
                own, total = next(totals)
                yield self._share(batch, size, total * size // own)
                continue
            parts = [] if batch is None else self._cut(batch, size)
            if not (agreed := in_step(world, parts, self._limit or 0)):
                return
            fillers = [MicroBatch(self._moved(filler.batch), 0) for filler in agreed.micro_batches[len(parts) :]]
            yield self._share(batch, size, agreed.samples, fillers)

    def _known_totals(self) -> Iterator[tuple[int, int]] | None:
        """This rank's samples in each remaining step, and all ranks', if they take equally many passes."""
        every = self._world.everyones(known_sizes(self._loader))
        if None in every or len({sum(repeats for _, repeats in sizes) for sizes in every}) > 1:
            return None
        if self._limit and any(sizes != every[0] for sizes in every):
            return None
        steps = zip(*(itertools.chain(*itertools.starmap(itertools.repeat, sizes)) for sizes in every), strict=True)
        return ((max(1, sizes[self._world.rank]), sum(sizes)) for sizes in itertools.islice(steps, self.position, None))

    def _share(self, batch: Any, size: int, samples: int, fillers: Iterable[MicroBatch] = ()) -> RankBatch:
        if batch is None and not size:
            return self.finish(None, RankBatch(list(fillers), samples))
        batch = self._moved(batch)
        return self.finish(batch, RankBatch([*self._cut(batch, size), *fillers], samples))

    def _moved(self, batch: Any) -> Any:
        if self._on_cpu:
            return batch
        return _with_graphs_on(self._transfer(batch), self._world.device)


@contextlib.contextmanager
def generators_kept(*sets: object) -> Iterator[None]:
    """A user's loaders may share a generator, from which each pass over any of them draws."""
    found = [generator for one in sets if isinstance(one, LoaderBatches) for generator in one.generators()]
    states = [generator.get_state() for generator in found]
    try:
        yield
    finally:
        for generator, state in zip(found, states, strict=True):
            generator.set_state(state)


def _iterate(loader: Any) -> Iterator[Any]:
    plain = type(loader) is DataLoader and is_plain_tensors(loader.dataset) and loader.collate_fn is default_collate
    if not (plain and shortcuts.ENABLED) or loader.num_workers or loader.batch_sampler is None:
        return iter(loader)
    # One index operation makes each batch.
    batches = (take_rows(loader.dataset, rows) for rows in _indices(loader))
    if loader.pin_memory and torch.cuda.is_available():
        return ([tensor.pin_memory() for tensor in batch] for batch in batches)
    return batches


def _indices(loader: DataLoader[Any]) -> Iterator[Any]:
    """A DataLoader draws a seed for its workers before its sampler runs. So does this, for the same random numbers."""
    indices = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return indices


def _torch_size(batch: Any) -> int:
    first = batch[0] if type(batch) is list and batch else batch
    return first.size(0) if isinstance(first, torch.Tensor) else count_samples(batch)


def _with_graphs_on(nest: Any, device: torch.device) -> Any:
    """The graphs of PyTorch Geometric and DGL are no nests, and move by themselves."""
    if hasattr(nest, "num_nodes") and hasattr(nest, "to"):
        return nest.to(device)
    parts = parts_of(nest) or {}
    moved = {key: _with_graphs_on(part, device) for key, part in parts.items()}
    return nest if all(moved[key] is part for key, part in parts.items()) else with_parts(nest, moved)


def _warn(message: str) -> None:
    """Of something that only this rank may have seen."""
    console.say(f"Warning: {message}", any_rank=True)
