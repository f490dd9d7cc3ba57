"""Copy a dataset's state into the values that a checkpoint can hold, and back. Nothing in a checkpoint is pickled."""

import io
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

_PLAIN = (str, bytes, bool, int, float, type(None))
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def to_plain(value: Any) -> Any:
    """All but a plain value becomes a tuple that begins with its kind. Raises TypeError for a kind that is unknown."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return "dict", [(to_plain(key), to_plain(item)) for key, item in value.items()]
    if type(value) in _COLLECTIONS.values():
        return type(value).__name__, [to_plain(item) for item in value]
    if isinstance(value, deque):
        return "deque", [to_plain(item) for item in value], value.maxlen
    if isinstance(value, torch.Tensor):
        return "tensor", bytes_of(value).tobytes(), value.dtype, list(value.shape)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return "array" if isinstance(value, np.ndarray) else "number", file.getvalue()
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def bytes_of(tensor: torch.Tensor) -> npt.NDArray[np.uint8]:
    dense = tensor.detach().to_dense().cpu().contiguous()
    # A tensor of one element counts as contiguous with any stride.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def from_plain(plain: Any) -> Any:
    match plain:
        case ("dict", items):
            return {from_plain(key): from_plain(item) for key, item in items}
        case ("deque", items, limit):
            return deque(map(from_plain, items), limit)
        case ("tensor", data, dtype, shape):
            tensor = torch.empty(shape, dtype=dtype)
            bytes_of(tensor)[:] = np.frombuffer(data, np.uint8)
            return tensor
        case ("array", data):
            return np.load(io.BytesIO(data))
        case ("number", data):
            return np.load(io.BytesIO(data))[()]
        case (kind, items):
            return _COLLECTIONS[kind](map(from_plain, items))
    return plain
