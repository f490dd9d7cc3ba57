"""Make a generator's next item on a thread, while the last one is in use."""

import atexit
from collections.abc import Generator
from concurrent.futures import wait
from typing import TypeVar

from wellcar.storage.background import DaemonThreads

T = TypeVar("T")
_SECONDS_AT_EXIT = 3


def ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """No item may be None."""
    thread = DaemonThreads(1)
    coming = thread.submit(next, items, None)

    def settle() -> None:
        """Python aborts if it exits while a daemon thread is inside pyarrow or a tokenizer."""
        wait([coming], _SECONDS_AT_EXIT)

    atexit.register(settle)
    try:
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
    finally:
        thread.submit(items.close)
        thread.submit(atexit.unregister, settle)
        thread.shutdown()
