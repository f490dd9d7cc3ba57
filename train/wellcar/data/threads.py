"""Work on batches while the next are read. Arrow and numpy do theirs without the interpreter's lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from wellcar.base.machine import cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each holds a batch in memory, and one reader cannot keep more busy.
_MOST_THREADS = 4


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map` would give them, errors too: of two faults in a file, the one that is reported is the first."""
    threads, remaining = min(_MOST_THREADS, cpu_count()), iter(items)
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads, "batches") as pool:
        while True:
            try:
                item = next(remaining)
            except StopIteration:
                break
            except Exception:
                yield from (future.result() for future in waiting)
                raise
            waiting.append(pool.submit(work, item))
            if len(waiting) > threads or waiting[0].done():
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
