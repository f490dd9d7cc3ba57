"""Flash attention over packed sequences, which torch has only for GPUs. It refuses what the real kernel refuses."""

import itertools

import torch

from pretend import record

_library = torch.library.Library("aten", "IMPL")


def install():
    _library.impl("_flash_attention_forward", _forward, "CPU")
    _library.impl("_flash_attention_backward", _backward, "CPU")


def _forward(query, key, value, starts, key_starts, longest, key_longest, dropout, causal, debug, **options):
    if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if starts.dtype != torch.int32 or any(tensor.stride(-1) != 1 for tensor in (query, key, value)):
        raise RuntimeError("cu_seqlens_q must have dtype int32, and inputs a contiguous last dimension")
    if query.shape[-1] % 8 or query.shape[-1] > 256 or value.shape != key.shape:
        raise RuntimeError("head_size must be a multiple of 8, at most 256, and the same for values")
    if starts[-1] != len(query) or starts.diff().max() > longest or starts.diff().min() < 0:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    record.note("flash", tokens=len(query), heads=query.shape[1], key_heads=key.shape[1])
    with torch.autocast("cpu", enabled=False):
        parts = [weights @ values for _, _, _, values, weights, _ in _each(query, key, value, starts, causal, options)]
    output, unused = torch.cat(parts, 1).transpose(0, 1).contiguous().to(query.dtype), torch.empty(0)
    return output, torch.zeros(query.shape[1], len(query)), unused, unused, unused


def _backward(gradient, query, key, value, output, sums, starts, key_starts, *rest, **options):
    causal, found = rest[3], []
    with torch.autocast("cpu", enabled=False):
        for span, queries, keys, values, weights, scale in _each(query, key, value, starts, causal, options):
            arriving = gradient[span].transpose(0, 1).float()
            of_weights = arriving @ values.mT
            of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
            found.append((of_scores @ keys, of_scores.mT @ queries, weights.mT @ arriving))
    return tuple(
        torch.cat(parts, 1).unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).contiguous().to(like.dtype)
        for parts, like in zip(zip(*found, strict=True), (query, key, value), strict=True)
    )


def _each(query, key, value, starts, causal, options):
    """For each sequence: its span, its three inputs as (heads, tokens, width), its attention weights and the scale."""
    scale, left = options.get("scale") or query.shape[-1] ** -0.5, options.get("window_size_left")
    right = 0 if causal else options.get("window_size_right")
    for span in itertools.starmap(slice, itertools.pairwise(starts.tolist())):
        queries, keys, values = (
            tensor[span].float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)
            for tensor in (query, key, value)
        )
        seen = torch.ones(queries.shape[1], queries.shape[1], dtype=torch.bool)
        seen = seen if right in (None, -1) else seen.tril(right)
        seen = seen if left in (None, -1) else seen.triu(-left)
        weights = (queries @ keys.mT * scale).masked_fill(~seen, -torch.inf).softmax(-1)
        yield span, queries, keys, values, weights, scale
