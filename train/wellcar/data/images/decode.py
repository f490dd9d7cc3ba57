"""Decode image files into 8-bit pixels of one size, the same way for training and for prediction."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from wellcar.base.errors import require

# Pillow knows more formats, and runs an outside program for some of them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_DEEP_GREY = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")
_QUARTER_TURNS = (5, 6, 7, 8)
_ORIENTATION = 0x0112

Shape = tuple[int, int, int]
"""Channels, height and width."""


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
