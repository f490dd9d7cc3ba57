"""Image files: find them and their labels, and decode them."""

import io
import os
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from wellcar.base.console import warn
from wellcar.base.errors import UserError, require
from wellcar.data.kinds import is_image, is_note, own_part
from wellcar.data.tables.cells import as_text
from wellcar.data.tables.names import find_column, listing
from wellcar.data.tables.origin import place
from wellcar.data.tables.reader import is_table, read_table
from wellcar.data.tables.settings import TableSettings
from wellcar.job.channel import Channel

# Pillow knows more formats, and runs an outside program for some of them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_DEEP_GREY = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")
_QUARTER_TURNS = (5, 6, 7, 8)
_ORIENTATION = 0x0112

Shape = tuple[int, int, int]
"""Channels, height and width."""


def class_folders(channel: Channel, files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Each image, and the name of its class's folder."""
    images = {file: file.relative_to(channel.path).parts[:-1] for file in files if is_image(file)}
    if not images:
        raise UserError(
            f"Channel {channel.name}: {channel.path} holds no images. Give a folder with a subfolder for each class, "
            "a table of paths and labels, or arrays in NPZ or IDX files."
        )
    if others := [file for file in files if file not in images and not is_note(file)]:
        shown = listing((str(file.relative_to(channel.path)) for file in others), 5)
        warn(f"Channel {channel.name}: not read, as they are not named like images: {shown}.")
    images = _unwrapped(images)
    # Folders for `train` and `test` hold the classes' folders. A class may be called `train` too.
    if any(len(folders) > 1 for folders in images.values()):
        own = own_part(channel, list(images), lambda file: "".join(images[file][:1]))
        images = _unwrapped({file: images[file] for file in own})
    if loose := [file for file, folders in images.items() if not folders]:
        raise UserError(
            f"{loose[0]} is in no class's folder, like {len(loose):,} images in all. "
            "Move each into a subfolder named for its class, or add a CSV file of paths and labels."
        )
    return list(images), [folders[0] for folders in images.values()]


def _unwrapped(images: dict[Path, tuple[str, ...]]) -> dict[Path, tuple[str, ...]]:
    """Without the folders that every image is in, as an archive leaves them."""
    while len({folders[:1] for folders in images.values()}) == 1 and min(map(len, images.values())) > 1:
        images = {file: folders[1:] for file, folders in images.items()}
    return images


class Finder:
    """Finds the file that a cell names: by its path from the table, else by its name with or without the extension."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.named: dict[str, list[Path]] = {}
        for file in filter(is_image, files):
            for key in (file.name, file.stem):
                self.named.setdefault(_composed(key), []).append(file)

    def find(self, cell: str | None, table: Path) -> Path | None:
        if not cell:
            return None
        path = Path(cell.replace("\\", "/"))
        # Unlike Path.is_file, this takes any text, however long.
        if os.path.isfile(direct := table.parent / path):
            return direct
        found = self.named.get(_composed(path.name), [])
        # A table made on another machine has that machine's paths, which still end in the same folders.
        for depth in range(2, len(path.parts) + 1):
            if len(found) > 1:
                folders = _composed("/".join(path.parts[-depth:-1]))
                found = [file for file in found if _composed("/".join(file.parent.parts[1 - depth :])) == folders]
        if len(found) > 1:
            found = [file for file in found if table.stem in file.parts[len(table.parent.parts) : -1]]
        return found[0] if len(found) == 1 else None


def _composed(name: str) -> str:
    """macOS stores an accent in a file's name as a character of its own."""
    return unicodedata.normalize("NFC", name)


def path_tables(
    channel: Channel, files: Sequence[Path], column: str | None, settings: TableSettings | None = None
) -> Iterator[tuple[pa.Table, str, list[Path]]]:
    """Batches of the channel's tables that name images, each with that column's name and each row's file."""
    tables = [file for file in files if is_table(file) or (len(files) == 1 and not is_image(file))]
    if not tables:
        return
    finder = Finder(files)
    known = {
        table: name for table in tables if (name := _path_column(table, finder, column, settings, len(files) == 1))
    }
    for table in own_part(channel, list(known), lambda file: file.name, only=True):
        for batch in read_table(table, settings=settings):
            cells = as_text(batch[known[table]]).to_pylist()
            paths = [finder.find(cell, table) for cell in cells]
            if None in paths:
                row = paths.index(None)
                raise UserError(
                    f"{place(batch, row)}: there is no image {cells[row] or ''!r}. Give paths that start from the "
                    "table's folder, and pass the folder that holds both the table and the images."
                )
            yield batch, known[table], [path for path in paths if path]


def _path_column(
    table: Path, finder: Finder, wanted: str | None, settings: TableSettings | None, alone: bool
) -> str | None:
    try:
        batch = next(read_table(table, settings=settings))
        if wanted is not None:
            return find_column(batch.column_names, wanted, "image_column")
    except UserError:
        # Beside images, a JSON or CSV file may be anything.
        if alone or (wanted is not None and table.suffix.lower() != ".json"):
            raise
        return None
    scores = {}
    for name in batch.column_names:
        cells = [cell for cell in as_text(batch[name].slice(0, 50)).to_pylist() if cell]
        named = {cell for cell in cells if is_image(Path(cell))}
        found = {cell for cell in cells if finder.find(cell, table)}
        # Labels such as 0 and 1 can be files' names too, but fewer different ones.
        scores[name] = (len(found), len(named)) if found or (alone and named) else (0, 0)
    best = max(scores, key=lambda name: scores[name])
    if alone and not any(scores[best]):
        raise UserError(
            f"{table} has no column of image paths. Name it with --image_column, and pass the folder that holds both "
            f"the table and the images. Its columns are {listing(batch.column_names)}."
        )
    return best if any(scores[best]) else None


class UnreadableImage(Exception):
    """The message is the cause. The caller knows which file or row it was."""


def image_shape(source: Path | bytes) -> Shape:
    """The image's own shape, upright. Only its header is read."""
    with _open(source) as image:
        # A PNG may keep its EXIF data after the pixels, which would have to be decoded.
        turned = image.format != "PNG" and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
        width, height = image.size[::-1] if turned else image.size
        return 1 if image.mode in ("1", "L", "LA", *_DEEP_GREY) else 3, height, width


def decode(source: Path | bytes, shape: Shape) -> npt.NDArray[np.uint8]:
    """The whole image, upright, on white where it is transparent, and stretched to `shape`."""
    from PIL import Image, ImageOps

    channels, height, width = shape
    with _open(source) as image:
        try:
            # JPEG can decode straight to a fraction of its size, which is several times as fast.
            image.draft(None, (2 * max(height, width),) * 2)
            upright = _opaque(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
        except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
            raise UnreadableImage(f"it is damaged ({error})") from None
    pixels = np.array(upright.resize((width, height), Image.Resampling.BILINEAR))
    return np.ascontiguousarray(pixels.reshape(height, width, -1).transpose(2, 0, 1))


def _open(source: Path | bytes) -> Any:
    pillow = require("PIL.Image", "image")
    # Pillow warns from 89 megapixels, which cameras exceed, and refuses from twice that.
    warnings.filterwarnings("ignore", category=pillow.DecompressionBombWarning)
    pillow.init()
    try:
        formats = [name for name in _FORMATS if name in pillow.OPEN]
        return pillow.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
    except pillow.DecompressionBombError:
        raise UnreadableImage(f"it has over {2 * pillow.MAX_IMAGE_PIXELS:,} pixels") from None
    except pillow.UnidentifiedImageError:
        raise UnreadableImage("it is not a JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF or PPM image") from None
    except Exception as error:
        raise UnreadableImage(getattr(error, "strerror", None) or f"it is damaged ({error})") from None


def _opaque(image: Any) -> Any:
    from PIL import Image

    if image.mode in _DEEP_GREY:
        # Pillow's own conversion clips at 255, which turns most 16-bit images white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        return Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
