"""Flash attention for packed rows.

transformers keeps the sequences of a row apart with a mask, and torch's flash kernel takes none. Its variable-length
form takes where each sequence starts, and so also skips the products between sequences.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from wellcar.base.errors import require

_NAME, _TRIAL = "wellcar_packed", "wellcar_trial"
# In torch 2.11 the kernel wants a key for each query head.
_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters
# What some models ask of their attention, and the kernel does not do.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")


class _Shape(NamedTuple):
    heads: int
    key_heads: int
    width: int
    window: int | None


class _Unsuited(Exception):
    pass


def inputs(batch: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Further arguments for a model that `enable` has accepted. Given a mask of four axes, it builds none."""
    ids = batch["input_ids"]
    unread = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    return {"attention_mask": unread, "cu_seq_lens_q": batch["starts"]}


def enable(model: Any, dtype: torch.dtype) -> str | None:
    """Switch `model`, which is still on the CPU, to the kernel. Returns the reason if it cannot be.

    A call without `inputs`, as in generating, still goes to torch's usual attention.
    """
    if model.config._attn_implementation != "sdpa":
        return "it has attention of its own"
    transformers = require("transformers", "text")
    try:
        for shape in _shapes_used(model, transformers):
            _try_kernel(shape, dtype)
    except _Unsuited as reason:
        model.set_attn_implementation("sdpa")
        return str(reason)
    usual = transformers.AttentionInterface()["sdpa"]

    def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        if (starts := options.get("cu_seq_lens_q")) is None:
            return usual(module, query, key, value, attention_mask, **options)
        query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
        return _flash(query, key, value, starts, options.get("scaling"), options.get("sliding_window")), None

    _use(model, transformers, _NAME, attend)
    return None


def _use(model: Any, transformers: Any, name: str, attention: Callable[..., Any]) -> None:
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(name)


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    starts: torch.Tensor,
    scale: float | None,
    window: int | None,
) -> torch.Tensor:
    """From (rows, heads, tokens, width) to (rows, tokens, heads, width), as transformers wants it."""
    rows, heads, length, _ = query.shape
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window and window < length else -1, 0)}
    if (groups := heads // key.shape[1]) > 1:
        if _TAKES_GROUPS:
            options["enable_gqa"] = True
        else:
            key, value = (tensor.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for tensor in (key, value))
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1).contiguous() for tensor in (query, key, value))
    output: Any = varlen_attn(query, key, value, starts, starts, length, length, **options)
    joined: torch.Tensor = output.unflatten(0, (rows, length))
    return joined


def _shapes_used(model: Any, transformers: Any) -> set[_Shape]:
    """Pass four tokens through the model, and see what each layer asks of its attention."""
    ids = torch.tensor([[1, 2, 3, 4]])
    given = inputs({"input_ids": ids, "starts": torch.tensor([0, 4], dtype=torch.int32)})
    shapes = []

    def note(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        if options.get("dropout"):
            raise _Unsuited("its attention has dropout")
        plain = attention_mask is given["attention_mask"] and all(options.get(name) is None for name in _UNSUPPORTED)
        causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
        if not (plain and causal and "cu_seq_lens_q" in options and value.shape == key.shape):
            raise _Unsuited("its attention is not the plain causal kind")
        shapes.append(_Shape(query.shape[1], key.shape[1], query.shape[3], options.get("sliding_window")))
        return torch.zeros_like(query).transpose(1, 2).contiguous(), None

    _use(model, transformers, _TRIAL, note)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.train()(input_ids=ids, use_cache=False, **given)
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise _Unsuited("it needs a mask") from None
    # A window or a chunk that only the mask knows of would be lost.
    config = model.config.get_text_config()
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    if ["sliding_attention" if shape.window else "full_attention" for shape in shapes] != list(kinds):
        raise _Unsuited("some of its layers attend in a way of their own")
    return set(shapes)


def _try_kernel(shape: _Shape, dtype: torch.dtype) -> None:
    """On this GPU and this torch, its results and gradients must be those of plain attention on each sequence."""
    bounds, generator = [0, 150, 151, 192, 192], torch.Generator().manual_seed(0)
    window = shape.window and min(shape.window, 100)
    sizes = [(1, heads, bounds[-1], shape.width) for heads in (shape.heads, shape.key_heads, shape.key_heads)]
    whole = [torch.randn(size, generator=generator).to(dtype).float().requires_grad_() for size in sizes]
    parts = []
    for start, end in itertools.pairwise(bounds[:-1]):
        seen = torch.ones(end - start, end - start, dtype=torch.bool).tril().triu(1 - (window or end))
        query, key, value = (tensor[:, :, start:end] for tensor in whole)
        parts.append(functional.scaled_dot_product_attention(query, key, value, seen, scale=0.1, enable_gqa=True))
    expected = torch.cat(parts, 2).transpose(1, 2)
    expected.square().sum().backward()
    try:
        query, key, value = halves = [tensor.detach().to("cuda", dtype).requires_grad_() for tensor in whole]
        found = _flash(query, key, value, torch.tensor(bounds, dtype=torch.int32, device="cuda"), 0.1, window)
        found.float().square().sum().backward()
    except (RuntimeError, TypeError, ValueError) as error:
        raise _Unsuited(f"the kernel failed here: {str(error).strip().splitlines()[0]}") from None
    pairs: list[Any] = [(found, expected), *((one.grad, other.grad) for one, other in zip(halves, whole, strict=True))]
    if not all((one.float().cpu() - other).norm() < 0.05 * other.norm() for one, other in pairs):
        raise _Unsuited("the kernel's results differ here from plain attention's")
