"""Calls to a store that may never answer. They run on threads that hold up neither their caller nor the exit."""

import errno
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_POLL = 0.05
_moved = 0.0


def note_progress() -> None:
    """A store has answered, or taken more bytes."""
    global _moved
    _moved = time.monotonic()


class DaemonThreads(Executor):
    """Python joins the threads of a ThreadPoolExecutor as it exits, even those that wait for a dead server."""

    def __init__(self, max_workers: int) -> None:
        self._most, self._started = max_workers, 0
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> "Future[T]":
        future: Future[T] = Future()

        def task() -> None:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(function(*args, **keywords))
            except BaseException as error:
                future.set_exception(error)

        self._tasks.put(task)
        if self._started < self._most:
            self._started += 1
            threading.Thread(target=self._serve, name="store", daemon=True).start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """It never waits: each thread ends once the tasks are done."""
        for _ in range(self._most):
            self._tasks.put(None)

    def _serve(self) -> None:
        for task in iter(self._tasks.get, None):
            task()
            del task  # It may hold a large buffer.


class Call(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self.began = time.monotonic()
        with DaemonThreads(1) as thread:
            self.future = thread.submit(work)

    def silence(self) -> float:
        return time.monotonic() - max(self.began, _moved)

    def wait(self, patience: float, left: Callable[[], float] = lambda: math.inf) -> bool:
        """Whether it has ended, before nothing had moved for `patience` seconds, and while time was `left`."""
        while not self.future.done() and (seconds := min(patience - self.silence(), left())) > 0:
            wait([self.future], min(seconds, _POLL))
        return self.future.done()

    def result(self, location: str, patience: float, limit: float = math.inf) -> T:
        """Raises TimeoutError after `patience` seconds of silence, or after `limit` seconds in all."""
        if not self.wait(patience, lambda: self.began + limit - time.monotonic()):
            raise unanswered(location, time.monotonic() - self.began)
        return self.future.result()


def unanswered(location: str, seconds: float) -> OSError:
    return TimeoutError(errno.ETIMEDOUT, f"it had not succeeded after {seconds:.1f} s", location)


def reason(error: OSError) -> str:
    return (error.strerror or str(error)).removesuffix(".")
