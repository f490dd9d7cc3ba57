"""Read images that are stored as arrays: NPZ and NPY files, and the IDX files of MNIST and its relatives."""

import contextlib
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from wellcar.base.errors import UserError
from wellcar.data.kinds import UNPACK_ERRORS, own_part, unpacked
from wellcar.job.channel import Channel

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

Array = npt.NDArray[Any]


@dataclass(frozen=True)
class Stored:
    """An array that has not been read yet."""

    file: Path
    key: str
    """Its name within an NPZ file; empty for a file that holds one array."""
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.file}, array {self.key}" if self.key else str(self.file)

    def load(self) -> Array:
        with _reading(self.file):
            if self.key:
                with np.load(self.file) as archive:
                    return np.asarray(archive[self.key])
            if self.file.suffix.lower() == ".npy":
                return np.asarray(np.load(self.file, mmap_mode="r"))
            with self.file.open("rb") as raw, unpacked(raw) as file:
                dtype, shape = _idx_header(file)
                return np.frombuffer(file.read(), dtype).reshape(shape)


def find_arrays(channel: Channel, files: Sequence[Path]) -> list[list[Stored]]:
    """The channel's own arrays, in groups that belong together: one for each NPZ file, and one for loose files."""
    # Downloaders leave the compressed file beside the unpacked one.
    files = [file for file in files if file.suffix != ".gz" or file.with_suffix("") not in files]
    stored = [array for file in files for array in _arrays_in(file)]
    groups: dict[Path, list[Stored]] = {}
    for array in own_part(channel, stored, lambda array: f"{array.file.relative_to(channel.path)} {array.key}"):
        groups.setdefault(array.file if array.key else array.file.parent, []).append(array)
    return list(groups.values())


def images_in(group: Sequence[Stored]) -> Stored:
    found = [array for array in group if len(array.shape) in (3, 4)]
    if len(found) != 1:
        raise UserError(
            f"{group[0].file}: expected one array of images, shaped (count, height, width) or with a further axis for "
            f"channels, but found {_listed(group)}."
        )
    return found[0]


def labels_in(group: Sequence[Stored], target: str | None) -> list[str]:
    images = images_in(group)
    found = [array for array in group if len(array.shape) in (1, 2) and array.shape[0] == images.shape[0]]
    found = [array for array in found if target in (array.key, array.file.stem)] or found
    if len(found) != 1:
        advice = "Choose one with --target NAME." if found else "Put the labels beside the images."
        raise UserError(f"{images}: expected one array of {images.shape[0]} labels among {_listed(group)}. {advice}")
    labels = found[0].load()
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise UserError(f"{found[0]} is not one label for each image, nor one-hot rows. Each image has one class.")
        labels = labels.argmax(1)
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise UserError(f"{found[0]} holds fractions or NaN, which are no classes. Give whole numbers or names.")
        labels = labels.astype(np.int64)
    return [label.decode() if isinstance(label, bytes) else str(label) for label in labels.ravel().tolist()]


def channels_first(images: Array) -> Array:
    """(count, channels, height, width). Of an array's first and last axes, the shorter one holds the channels."""
    if images.ndim == 3:
        return images[:, None]
    return images if images.shape[1] < images.shape[3] else images.transpose(0, 3, 1, 2)


def _listed(group: Sequence[Stored]) -> str:
    return ", ".join(f"{array.key or array.file.name} {array.shape}" for array in group)


def _arrays_in(path: Path) -> list[Stored]:
    with _reading(path):
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                return [Stored(path, name.removesuffix(".npy"), _npy_shape(archive.open(name))) for name in names]
        if path.suffix.lower() == ".npy":
            return [Stored(path, "", _npy_shape(path.open("rb")))]
        with path.open("rb") as raw, unpacked(raw) as file:
            return [Stored(path, "", _idx_header(file)[1])]


def _npy_shape(file: IO[bytes]) -> tuple[int, ...]:
    with file:
        old = np.lib.format.read_magic(file) == (1, 0)
        return tuple((np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)[0])


def _idx_header(file: IO[bytes]) -> tuple[str, tuple[int, ...]]:
    zero, code, axes = struct.unpack(">HBB", file.read(4))
    if zero or code not in _IDX_TYPES:
        raise ValueError("it does not begin as an IDX file does")
    return _IDX_TYPES[code], struct.unpack(f">{axes}I", file.read(4 * axes))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*UNPACK_ERRORS, ValueError, struct.error, zipfile.BadZipFile) as error:
        if "object" in str(error).lower():
            raise UserError(f"{path} holds Python objects, which are not safe to load. Save numbers or text.") from None
        raise UserError(f"Cannot read {path}: {error}. It may be cut short: copy or save it again.") from None
