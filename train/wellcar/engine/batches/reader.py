"""Read a user's iterable in one process, and find a place in it again.

A place is found by the dataset's own state from before the last batch that was read. That batch is then read again,
and must be what it was. A state that leaves something out, such as a shuffle buffer, is thus noticed.
"""

import contextlib
import inspect
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from wellcar.engine import randomness
from wellcar.engine.batches.overlap import digest
from wellcar.engine.batches.plain import from_plain, to_plain

# A state that takes longer than this to copy is copied only so often that it takes a twentieth of the time.
_QUICK_SECONDS, _SPACING = 0.002, 20
_PULSE_SECONDS = 0.2


class Mark(NamedTuple):
    """The dataset's state and its random numbers, after `items` items of an epoch."""

    epoch: int
    items: int
    state: Any
    random: dict[str, Any]


class Cursor(NamedTuple):
    """The place after `items` items of an epoch, which were taken in `takes` goes."""

    epoch: int
    items: int
    takes: int
    last_take: int
    check: int | None
    """A digest of the first and the last item of the last take."""
    mark: Mark | None
    random: dict[str, Any] | None
    """None if the stream had been read further."""


class Reader:
    def __init__(self, name: str, dataset: Any, seed: int) -> None:
        self.name, self.dataset, self.seed = name, dataset, seed
        self.rebuild: Callable[[], Any] | None = None
        """Makes the dataset anew."""
        self.lock: Any = contextlib.nullcontext()
        """Hugging Face's set_epoch adds to a number in shared memory, so data workers must take turns."""
        self.notes: list[str] = []
        """For the log. A data worker sends them along with its batches."""
        self.cursor: Cursor | None = None
        self.takes = 0
        self._epoch: int | None = None
        self._count, self._ended = 0, False
        self._items: Iterator[Any] = iter(())
        self._ahead: deque[Any] = deque()
        self._random: dict[str, Any] = {}
        self._mark: Mark | None = None
        self._marks, self._next_mark = name == "train" and _has_state(dataset), 0.0
        self._first_state: Any = None

    def peek(self, epoch: int, count: int) -> list[Any]:
        """The first items, which are kept for `take`, since a stream may give them only once."""
        if self._epoch is None:
            self._begin(epoch)
        with self._own_random():
            self._ahead.extend(itertools.islice(self._items, max(0, count - len(self._ahead))))
        return list(self._ahead)[:count]

    def take(self, count: int, noted: bool = True) -> list[Any]:
        """Up to `count` items. If they are `noted`, `cursor` becomes the place after them."""
        with self._own_random():
            mark = self._new_mark() if noted and self._count and not self._ahead else None
            items = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
            items += itertools.islice(self._items, count - len(items))
        self._ended = len(items) < count
        if items:
            self._count, self.takes, self._mark = self._count + len(items), self.takes + 1, mark or self._mark
        if items and noted:
            assert self._epoch is not None
            random = None if self._ahead else self._random
            self.cursor = Cursor(self._epoch, self._count, self.takes, len(items), _check(items), self._mark, random)
        return items

    def go_to(self, epoch: int, cursor: Cursor | None, resumed: bool) -> Iterator[None]:
        """Get ready to take what follows `cursor` in `epoch`. It yields every so often while that lasts.

        A cursor from the epoch before is the end of that one. A dataset may count its epochs itself, so it is read to
        its end from there, as it was the first time.
        """
        if cursor is None:
            if self._is_at_start(epoch):
                return
            if resumed or not self._ended:
                self.reset()
            self._mark = self.cursor = None
        else:
            if cursor is not self.cursor:
                yield from self._find(cursor)
                self.cursor, self.takes, self._mark = cursor, cursor.takes, cursor.mark
                if cursor.random and not self._ahead:
                    self._random = cursor.random  # After a mark, `__iter__` has drawn its own a second time.
            if cursor.epoch == epoch:
                return
            yield from self._skip(None)
        self._begin(epoch)

    def _find(self, cursor: Cursor) -> Iterator[None]:
        """Each way takes longer than the one before."""
        what = f"the {self.name} stream"
        if not cursor.mark:
            if cursor.epoch == 0 and not self._is_at_start(0):
                self.reset()
            if self.name == "train" and not _has_state(self.dataset):
                self.notes.append(
                    f"To find its place, {what} is read again from the start of epoch {cursor.epoch + 1}. "
                    "With state_dict() and load_state_dict(state), it would not have to be."
                )
        if (yield from self._walk(cursor.mark or cursor.epoch, cursor)):
            return
        if self._is_repeatable():
            if cursor.mark:
                self.notes.append(
                    f"Warning: The state of {what} does not lead back to the same samples, as when it leaves out a "
                    f"shuffle buffer. So the stream is read again from the start of epoch {cursor.epoch + 1}."
                )
            # Without a mark, the dataset may have had a position of its own left from a look at its first samples.
            if cursor.mark or (cursor.epoch and _has_state(self.dataset)):
                self.reset()
                if (yield from self._walk(cursor.epoch, cursor)):
                    return
            if cursor.epoch:
                self.notes.append(
                    f"The order of {what} depends on its earlier epochs, so those are read again too. "
                    "To avoid that, let it follow from set_epoch(epoch)."
                )
                self.reset()
                if (yield from self._walk(0, cursor)):
                    return
        self.notes.append(
            f"Warning: Read again, {what} gives other samples than before, so the job does not go on exactly. If their "
            "order has changed, this epoch leaves some out and repeats others. Seed whatever is random in it."
        )

    def _walk(self, start: Mark | int, cursor: Cursor) -> Generator[None, None, bool]:
        """From a mark or the start of an epoch. Returns whether the last take is what it was."""
        if isinstance(start, Mark):
            self._begin(start.epoch)
            # A loader draws a seed as it starts, which it did with the epoch's first random numbers.
            with self._own_random():
                self.dataset.load_state_dict(from_plain(start.state))
                self._items = _each(iter(self.dataset), started=True)
            self._count, self._random = start.items, start.random
        elif not self._is_at_start(start):
            self._begin(start)
        assert self._epoch is not None
        while self._epoch < cursor.epoch:
            yield from self._skip(None)
            self._begin(self._epoch + 1)
        yield from self._skip(cursor.items - cursor.last_take - self._count)
        items = self.take(cursor.last_take, noted=False)
        return len(items) == cursor.last_take and cursor.check in (None, _check(items))

    def _skip(self, count: int | None) -> Iterator[None]:
        """None is all that are left."""
        ahead = (self._ahead.popleft() for _ in range(len(self._ahead)))
        items = itertools.islice(itertools.chain(ahead, self._items), count)
        while True:
            yield
            until = time.monotonic() + _PULSE_SECONDS
            with self._own_random():
                for _ in items:
                    self._count += 1
                    if time.monotonic() > until:
                        break
                else:
                    return

    def _is_at_start(self, epoch: int) -> bool:
        return self._epoch == epoch and not (self._count or self._ended)

    def _is_repeatable(self) -> bool:
        """Whether two new datasets begin alike. If not, no way of reading will find the same samples."""
        if not self.rebuild:
            return True
        datasets = self.rebuild(), self.rebuild()
        if datasets[0] is self.dataset:
            return True  # A look at it would move it.
        first, second = (Reader(self.name, dataset, self.seed).peek(0, 8) for dataset in datasets)
        return digest(first) == digest(second)

    def reset(self) -> None:
        """Make the dataset as it was before anything was read."""
        if self._epoch is None:
            return
        before = self.dataset
        self._items, self._epoch, self.cursor = iter(()), None, None
        self.dataset = self.rebuild() if self.rebuild else before
        if self.dataset is before and self._first_state is not None:
            before.load_state_dict(from_plain(self._first_state))

    def _begin(self, epoch: int) -> None:
        if _gives_one_pass(self.dataset):
            self.reset()
        with randomness.aside(randomness.derive(self.seed, "stream", epoch)):
            # Asked for its state, a loader would start to read. Other datasets may have none until they have started.
            if self._epoch is None and self._marks and not hasattr(self.dataset, "num_workers"):
                with contextlib.suppress(Exception):
                    self._first_state = to_plain(self.dataset.state_dict())
            with self.lock:
                _set_epoch(self.dataset, epoch)
            self._random = randomness.capture()
        self._items = _each(self.dataset, started=False)
        self._ahead.clear()
        self._epoch, self._count, self.takes, self._ended = epoch, 0, 0, False

    def _new_mark(self) -> Mark | None:
        if not self._marks or time.monotonic() < self._next_mark:
            return None
        assert self._epoch is not None
        began = time.thread_time()
        state = self.dataset.state_dict()
        try:
            mark = Mark(self._epoch, self._count, to_plain(state), self._random)
        except TypeError as error:
            self._marks = False
            self.notes.append(
                f"Warning: The state of the {self.name} stream is not saved, since {error}. A resume will read the "
                "stream again. Return only numbers, text, bytes, arrays, tensors, lists and dicts from state_dict()."
            )
            return None
        if (seconds := time.thread_time() - began) > _QUICK_SECONDS:
            self._next_mark = time.monotonic() + _SPACING * seconds
        return mark

    @contextlib.contextmanager
    def _own_random(self) -> Iterator[None]:
        """The stream's random numbers run on from item to item, however the items are cut into batches."""
        outside = randomness.capture()
        try:
            randomness.restore(self._random)
            yield
            self._random = randomness.capture()
        finally:
            randomness.restore(outside)


def _each(source: Any, started: bool) -> Iterator[Any]:
    """Calls `__iter__` once at most, when an item is wanted, and stays at its end, which not every iterator does."""
    items = source if started else iter(source)
    with contextlib.suppress(StopIteration):
        while True:
            yield next(items)


def _gives_one_pass(dataset: Any) -> bool:
    """A generator, a `map` or a file. An iterator that is written in Python may start anew in its `__iter__`."""
    return isinstance(dataset, Iterator) and not inspect.isfunction(type(dataset).__iter__)


def _check(items: list[Any]) -> int | None:
    return digest([items[0], items[-1]])


def _set_epoch(dataset: Any, epoch: int) -> None:
    """A loader leaves it to its user to tell its dataset and its samplers."""
    parts = [dataset]
    if hasattr(dataset, "batch_sampler"):
        batcher = dataset.batch_sampler
        parts += [getattr(dataset, "dataset", None), dataset.sampler, batcher, getattr(batcher, "sampler", None)]
    for part in parts:
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def _has_state(dataset: Any) -> bool:
    """The state_dict of LitData's datasets takes arguments, which only its own loader knows."""
    try:
        inspect.signature(dataset.state_dict).bind()
    except (AttributeError, TypeError):
        return False
    return hasattr(dataset, "load_state_dict")
