"""What a reader has made of a file. A task may read a file twice, but each thing is said once."""

import contextlib
import io
from collections.abc import Iterator
from functools import lru_cache

from wellcar.base.console import say


@lru_cache(maxsize=10_000)
def notice(message: str) -> None:
    say(message)


@contextlib.contextmanager
def unsaid() -> Iterator[None]:
    """For a first look at a file. Whoever reads it in earnest will say what there is to say."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        notice.cache_clear()
