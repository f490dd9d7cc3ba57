"""The state that a user's loader, or its stream or sampler, keeps of its own place."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from wellcar.base import console
from wellcar.engine.batches.plain import from_plain, to_plain
from wellcar.engine.batches.samplers import can_call, from_torchdata, inner_parts, is_torch_loader, samplers


class OwnState:
    """With no part that has a state, it has none and changes nothing."""

    def __init__(self, loader: Any = None) -> None:
        self.part = _stateful_part(loader)
        self.of_loader = self.part is not None and self.part is loader
        self.of_sampler = any(self.part is one for one in samplers(loader))
        # Data workers make the sampler run ahead of the batches.
        ahead = self.of_sampler and bool(loader.num_workers)
        self._seeks = not ahead and not any(map(_forgets_samples, [loader, *inner_parts(loader)]))
        # Asked for its state before it has started, torchdata's loader starts, and draws random numbers.
        self._answers = not from_torchdata(self.part)
        self._at_start: Any = None
        self.waiting: Any = None
        """A state from between two epochs, to be loaded before the next one starts."""

    def state(self) -> Any:
        if self.waiting is not None or self.part is None or not self._answers:
            return self.waiting
        try:
            state = self.part.state_dict()
        except Exception:
            return None  # Some have no state until they have started.
        try:
            return to_plain(state)
        except TypeError as error:
            console.warn(f"The state of the {type(self.part).__name__} is not saved, since {error}.")
            self.part = None
            return None

    def place(self, is_last: bool) -> Any:
        """A state that leads to the next batch, or None. One that has not changed in this epoch holds no place."""
        # Given its state from after an epoch's last batch, LitData's loader goes on with the next epoch.
        is_ambiguous = is_last and not (self.of_sampler or from_torchdata(self.part))
        state = self.state() if self._seeks and not is_ambiguous else None
        return None if state == self._at_start else state

    def begin(self, prepare: Callable[[], None], iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """An epoch from its start. `prepare` sets the epoch and the random states, and may be called twice."""
        waiting, self.waiting = self.waiting, None
        if waiting is not None:
            self._load(waiting)
            if from_torchdata(self.part):
                iter(self.part)  # Given a finished epoch, it starts twice.
        prepare()
        self._at_start = self.state()
        self._answers, items = True, iterate()
        return items if waiting is None else _or_again(items, prepare, iterate)

    def seek(self, place: Any, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self.waiting, self._at_start, self._answers = None, None, True
        self._load(place)
        return iterate()

    def _load(self, state: Any) -> None:
        self.part.load_state_dict(from_plain(state))


def seeded_aside(loader: Any, items: Iterator[Any]) -> Iterator[Any]:
    """LitData's loader draws its workers' seed only with its first batch. It gets the one that it would draw now."""
    if not (isinstance(loader, DataLoader) and inspect.isgenerator(items)) or loader.generator is not None:
        return items
    generator = torch.Generator().set_state(torch.get_rng_state())

    def batches() -> Iterator[Any]:
        loader.generator = generator
        try:
            first = list(itertools.islice(items, 1))
        finally:
            loader.generator = None
        yield from first
        yield from items

    return batches()


def _or_again(items: Iterator[Any], prepare: Callable[[], None], iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The state after an epoch means its end to some, and the start of the next to others."""
    is_empty = True
    for item in items:
        is_empty = False
        yield item
    if is_empty:
        prepare()
        yield from iterate()


def _stateful_part(loader: Any) -> Any:
    parts = [loader]
    if is_torch_loader(loader) and not isinstance(loader.dataset, IterableDataset):
        parts += [loader.batch_sampler, *samplers(loader)]
    elif is_torch_loader(loader) and not loader.num_workers:  # Each worker moves only its own copy.
        parts.append(loader.dataset)
    return next(filter(_has_state, parts), None)


def _has_state(part: Any) -> bool:
    """The state_dict of LitData's datasets takes arguments, which only its own loader knows."""
    return can_call(part, "state_dict") and hasattr(part, "load_state_dict")


def _forgets_samples(dataset: Any) -> bool:
    """The state of a Hugging Face stream leaves out its shuffle buffer. Only private names show if it has one."""
    if not (isinstance(dataset, IterableDataset) and type(dataset).__module__.startswith("datasets.")):
        return False
    steps: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while steps:
        step = steps.pop()
        if step is None or "BufferShuffled" in type(step).__name__:
            return True
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return False
