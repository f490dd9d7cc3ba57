"""Which values are black and white, in images of more than 8 bits. One pair serves a whole data set."""

import re
from collections.abc import Sequence

import numpy as np

from wellcar.data.images.arrays import Array

Levels = Sequence[float]
"""The values of black and of white."""

# The usual whites, each with the share of its range that images must use for it to hold.
_USUAL = {1: 1 / 8, 255: 1 / 8, 65535: 1 / 2}
_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_ODD_IMAGES = 0.01
_FAR = 10
_STUCK = 3
_HIGH_CODE = re.compile(r"9{3,}|32767|65535")
# Values may go beyond black and white by the whole range, before they are clipped.
_LOWEST, _HIGHEST = -255, 510


def extent(values: Array) -> tuple[float, float]:
    """One image's lowest and highest values, without a code for no data, such as -9999, or a stuck pixel."""
    values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not values.size:
        return np.nan, np.nan
    low, high = values.min(), values.max()
    inner = values[(values > low) & (values < high)]
    if not inner.size or inner.min() == inner.max():
        return float(low), float(high)
    second, last_but_one = float(inner.min()), float(inner.max())
    reach = _FAR * (last_but_one - second)
    # A flat spot on a dark field lies far from all other values too, and may be all that there is to see.
    high_code = high >= 1e9 or _HIGH_CODE.fullmatch(f"{float(high):g}")
    drop_low = second - float(low) > reach and (low <= 0 or np.count_nonzero(values == low) <= _STUCK)
    drop_high = float(high) - last_but_one > reach and (high_code or np.count_nonzero(values == high) <= _STUCK)
    return second if drop_low else float(low), last_but_one if drop_high else float(high)


def choose_levels(extents: Sequence[tuple[float, float]], beside_bytes: bool = False) -> list[float] | None:
    """From the extents of a sample. Beside 8-bit images, white is that of the bit depth, so that the two agree."""
    known = np.array([pair for pair in extents if not np.isnan(pair[0])])
    if not len(known):
        return None
    black = float(np.quantile(known[:, 0], _ODD_IMAGES, method="higher"))
    white = float(np.quantile(known[:, 1], 1 - _ODD_IMAGES, method="lower"))
    for usual in _WHITES:
        if black >= 0 and white <= usual and (beside_bytes or white - black >= usual * _USUAL.get(usual, np.inf)):
            return [0.0, float(usual)]
    if white <= black:
        black, white = float(known.min()), float(known.max())
    return [black, white if white > black else black + 1]


def suit_bytes(levels: Levels) -> bool:
    """Whether an 8-bit copy of an image looks as the image itself does at these levels."""
    return levels[0] == 0 and levels[1] in _WHITES


def scaled(values: Array, levels: Levels) -> Array:
    """Floats with black at 0 and white at 255, and NaN as black."""
    black, white = levels
    with np.errstate(over="ignore"):
        result = (values.astype(np.result_type(values.dtype, np.float32)) - black) * (255 / (white - black))
    return np.ascontiguousarray(np.nan_to_num(result.clip(_LOWEST, _HIGHEST), copy=False), np.float32)


def is_clipped(pixels: Array) -> bool:
    """Whether next to nothing is left of a `scaled` image."""
    return bool(np.mean((pixels <= _LOWEST) | (pixels >= _HIGHEST)) > 0.9)
