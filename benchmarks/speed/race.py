"""Contenders take turns, a fraction of a second each, while every process of the others is suspended.

On a shared host, runs that follow one another differ by a tenth and more. Laps this short meet the same weather.
A contender's relay and checkpoint writer are suspended with it, and so run only in its own laps.
"""

import contextlib
import socket
from collections.abc import Mapping
from pathlib import Path

from running import Contender, Running

LAPS = 50
_WARM_UP = 5
# wellcar's workers ask this of glibc by themselves. It is no merit of the trainer, so every contender gets it.
_EQUAL = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


def race(contenders: Mapping[str, Contender], work: Path) -> dict[str, float]:
    """Each one's steps a second, on one thread. Its steps must be a multiple of LAPS."""
    with contextlib.ExitStack() as stack:
        field = {name: stack.enter_context(Running(contender, work)) for name, contender in contenders.items()}
        doors = [stack.enter_context(_start(running)) for running in field.values()]
        lanes = [
            (running, stack.enter_context(_admit(running, door)))
            for running, door in zip(field.values(), doors, strict=True)
        ]
        for running, line in lanes:
            _await_lap(running, line)
        for lap in range(1, LAPS):
            for running, line in lanes[:: -1 if lap % 2 else 1]:
                _release(running, line)
                _await_lap(running, line)
        for running, line in lanes:
            _release(running, line)
        for running in field.values():
            running.finish()
        return {name: _pace(running.times()) for name, running in field.items()}


def _start(running: Running) -> socket.socket:
    door = socket.socket(socket.AF_UNIX)
    with contextlib.chdir(running.folder):  # A socket's path has to be short.
        door.bind("referee")
    door.listen()
    door.settimeout(1)
    running.start(SPEED_LAP=str(running.contender.steps // LAPS), **_EQUAL)
    return door


def _admit(running: Running, door: socket.socket) -> socket.socket:
    while True:
        with contextlib.suppress(TimeoutError):
            return door.accept()[0]
        if not running.each("status"):
            running.fail()


def _await_lap(running: Running, line: socket.socket) -> None:
    if not line.recv(1):
        running.finish()
        running.fail()
    running.each("suspend")


def _release(running: Running, line: socket.socket) -> None:
    running.each("resume")
    line.send(b".")


def _pace(times: list[float]) -> float:
    times = times[len(times) * _WARM_UP // LAPS - 1 :]
    return (len(times) - 1) / (times[-1] - times[0])
