"""Pass a table through a batch at a time, by way of threads and the scratch disk, however long it is."""

import json
import mmap
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from wellcar.base.errors import UserError
from wellcar.base.machine import cpu_count

Columns = Mapping[str, npt.NDArray[Any]]
Item = TypeVar("Item")
Result = TypeVar("Result")
# Each holds a batch in memory, and one reader cannot keep more busy.
_MOST_THREADS = 4


def write_batches(folder: Path, batches: Iterable[pa.Table]) -> None:
    """A file each, as their types and origins differ. The folder has its name only once it is whole."""
    partial = folder.with_suffix(".partial")
    with _room(folder):
        shutil.rmtree(partial, ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)
        partial.mkdir(parents=True)
        for index, batch in enumerate(batches):
            with pa.ipc.new_file(str(partial / f"{index:09}.arrow"), batch.schema) as writer:
                writer.write_table(batch)
        partial.rename(folder)


def read_batches(folder: Path, *, delete: bool = False) -> Iterator[pa.Table]:
    """Mapped, so a column that is not used is not read."""
    for file in sorted(folder.iterdir()):
        with pa.memory_map(str(file)) as source:
            yield pa.ipc.open_file(source).read_all()
        if delete:
            file.unlink()
    if delete:
        folder.rmdir()


def write_arrays(folder: Path, batches: Iterable[Columns]) -> None:
    rows, shapes = 0, {}
    with _room(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            files = {}
            for batch in batches:
                for name, array in batch.items():
                    if name not in files:
                        files[name] = stack.enter_context((folder / name).open("wb"))
                        shapes[name] = (array.dtype.str, array.shape[1:])
                    files[name].write(np.ascontiguousarray(array).data)
                rows += len(array)
        (folder / "shapes.json").write_text(json.dumps([rows, shapes]))


def has_arrays(folder: Path) -> bool:
    return (folder / "shapes.json").exists()


def map_arrays(folder: Path) -> dict[str, npt.NDArray[Any]]:
    rows, shapes = json.loads((folder / "shapes.json").read_text())
    return {name: _map(folder / name, dtype, (rows, *shape)) for name, (dtype, shape) in shapes.items()}


def _map(path: Path, dtype: str, shape: tuple[int, ...]) -> npt.NDArray[Any]:
    if 0 in shape:
        return np.zeros(shape, dtype)
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Rows are read in a shuffled order, so reading ahead would only push useful pages out of memory.
    pages.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(pages, dtype).reshape(shape)


@contextmanager
def _room(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the encoded table to {folder.parent}: {error.strerror or error}. It takes about 8 bytes "
            "for each cell. Give the job a larger disk, or point TMPDIR at one."
        ) from None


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
