"""What there is to know of modules and schedulers besides their tensors."""

import enum
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
# They add hooks of their own as the model runs.
_HOOKING = ("wellcar.", "torch.", "transformers.")


class Description(NamedTuple):
    """Stands for a value that a checkpoint cannot hold."""

    text: str
    is_code: bool = False
    """If not, it is data, such as a cache or a last output, which the next forward pass may well make again."""


def attributes(owner: object, private: bool) -> dict[str, Any]:
    """Copies of the plain ones, and descriptions of the others."""
    names = [name for name in vars(owner) if name not in _OF_EVERY_MODULE and (private or name[0] != "_")]
    return {name: _copy_or_describe(vars(owner)[name]) for name in names}


def module_attributes(module: nn.Module) -> dict[str, Any]:
    """A library's private ones are left out: they note such things as that its hooks are in place."""
    buffers = {name: _copy_or_describe(buffer) for name, buffer in module.named_buffers(recurse=False)}
    kind: type = type(module)
    return attributes(module, private=_is_users(kind)) | buffers


def hooks(owner: object) -> list[str]:
    """The names of the user's hooks on a module, a parameter or an optimizer. torch has no public way to list them."""
    found = (hook for table in _hook_tables(owner) for hook in table.values())
    functions = [getattr(hook, "func", hook) for hook in found]
    users = [one for one in functions if not str(getattr(one, "__module__", "")).startswith(_HOOKING)]
    return sorted(map(_name, users))


def _hook_tables(owner: object) -> Iterator[dict[Any, Any]]:
    names = ["_backward_hooks", "_post_accumulate_grad_hooks"] if isinstance(owner, torch.Tensor) else vars(owner)
    for name in names:
        is_of_a_step = re.fullmatch(r"_(forward|backward|post_accumulate_grad|optimizer_step)\w*_hooks", name)
        if is_of_a_step and isinstance(table := getattr(owner, name, None), dict):
            yield table


def _copy_or_describe(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        items = [_copy_or_describe(item) for item in value]
        if not any(isinstance(item, Description) for item in items):
            return type(value)(items)
    if type(value) is dict and not isinstance(pairs := _copy_or_describe(list(value.items())), Description):
        return dict(pairs)
    if isinstance(value, torch.Tensor):
        return Description("a tensor" if nn.parameter.is_lazy(value) else f"a tensor of shape {list(value.shape)}")
    if isinstance(value, enum.Enum):
        return Description(str(value), is_code=True)
    return Description(_name(value), is_code=callable(value))


def _name(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


@functools.cache
def _is_users(kind: type) -> bool:
    """Whether it is the user's own class, with no other library's than torch's among its bases."""
    bases = [kind, *(base for base in kind.__mro__ if not base.__module__.startswith("torch."))]
    files = [str(getattr(sys.modules.get(base.__module__), "__file__", "")) for base in bases]
    return not any(re.search(r"(site|dist)-packages", file) for file in files)
