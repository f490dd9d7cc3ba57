"""Make a generator's next item on a thread, while the last one is in use."""

import atexit
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import TypeVar

from wellcar.storage.background import DaemonThreads

T = TypeVar("T")
Waiting = Callable[[], object]
"""Called after each second of a wait. It may raise, to end the wait."""
_SECONDS_AT_EXIT = 3


def ahead(items: Generator[T, None, None], waiting: Waiting = bool) -> Generator[T, None, None]:
    """No item may be None."""
    thread = DaemonThreads(1)
    coming: Future[T | None] = thread.submit(next, items, None)

    def settle() -> None:
        """Python aborts if it exits while a daemon thread is inside pyarrow or a tokenizer."""
        wait([coming], _SECONDS_AT_EXIT)

    def arrived() -> T | None:
        while not wait([coming], 1).done:
            waiting()
        return coming.result()

    atexit.register(settle)
    try:
        while (item := arrived()) is not None:
            coming = thread.submit(next, items, None)
            yield item
    finally:
        thread.submit(items.close)
        thread.submit(atexit.unregister, settle)
        thread.shutdown()
