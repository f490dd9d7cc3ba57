"""Take a loss on the joined outputs of a batch's parts, and find out whether it needs that."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from wellcar.engine import randomness
from wellcar.engine.batches.rows import NoRows
from wellcar.engine.distributed.replicas import nodes_of
from wellcar.engine.nests import map_tensors, tensors_in
from wellcar.engine.task import Loss

# bf16 keeps only eight bits.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 3e-2


def join(outputs: Sequence[Any], sizes: Sequence[int], widen: bool) -> Any:
    """Its float tensors are new leaves for autograd. Raises NoRows."""
    columns = [tensors_in(output) for output in outputs]
    if len(set(map(len, columns))) > 1 or not columns[0]:
        raise NoRows("the network's outputs do not hold equally many tensors")
    joined = []
    for parts in zip(*columns, strict=True):
        first = parts[0]
        if first.ndim and [part.shape for part in parts] != [(size, *first.shape[1:]) for size in sizes]:
            raise NoRows(f"the network gives an output of shape {list(first.shape)} for {sizes[0]} samples")
        # A temperature is the same for every part of a batch, and a further loss is not.
        if not (first.ndim or all(torch.equal(part, first) for part in parts)):
            raise NoRows("the network returns a number that depends on the samples")
        tensor = (torch.cat(parts) if first.ndim else first).detach()
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        joined.append((tensor.float() if widen and is_half else tensor).requires_grad_(tensor.is_floating_point()))
    remaining = iter(joined)
    return map_tensors(outputs[0], lambda _: next(remaining))


def kept(output: Any) -> Any:
    """A copy without its history. A CUDA graph writes each output over the last."""
    return map_tensors(output, lambda tensor: tensor.detach().clone())


def now() -> int:
    """Autograd numbers its operations as they are made."""
    return torch._C._autograd._get_sequence_nr()


def check_made_since(start: int, value: torch.Tensor) -> None:
    """Raises NoRows if a loss has an older history, as it does with a hook's features or a VAE's `network.kl`."""
    if any(node._sequence_nr() < start for node in nodes_of(value)):
        raise NoRows("the loss function uses a tensor that the network has left behind")


def gradients_of(value: torch.Tensor, joined: Any) -> list[torch.Tensor | None]:
    """One for each tensor in `joined`."""
    tensors = tensors_in(joined)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    if not (leaves and value.requires_grad):
        return [None] * len(tensors)
    found = iter(torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


def carrying(gradients: Sequence[torch.Tensor | None], output: Any, start: int, stop: int) -> Any:
    """A number whose gradient in `output` is these rows of `gradients`."""
    total: Any = 0
    for tensor, gradient in zip(tensors_in(output), gradients, strict=True):
        if gradient is not None and (tensor.ndim or not start):
            own = gradient[start:stop] if tensor.ndim else gradient
            # An output that is masked may be infinite.
            total = total + ((tensor - tensor.detach()).nan_to_num() * own).sum()
    return total


def adds_up(score: Callable[[int, int], Loss], size: int, joined: Any, is_half: bool) -> bool | None:
    """Whether two parts' losses, weighted by their counts, give the whole's. None if this batch cannot show it.

    `score` takes the loss of a range of samples. The gradients in `joined` are compared too.
    """
    tolerance, middle = _HALF_TOLERANCE if is_half else _TOLERANCE, max(1, (size - 1) // 2)
    whole = score(0, size).value
    if size < 2 or not whole.isfinite() or not whole or not torch.isclose(whole, score(0, size).value, 1e-6, 0):
        return None
    total: Any = 0
    counts = 0.0
    for start, stop in ((0, middle), (middle, size)):
        loss = score(start, stop)
        if count := float(stop - start if loss.count is None else loss.count):
            total, counts = total + loss.value * count, counts + count
    if not counts:
        return False
    pairs = zip(gradients_of(whole, joined), gradients_of(total / counts, joined), strict=True)
    compared = [(whole, total / counts), *((one, other) for one, other in pairs if one is not None)]
    return all(other is not None and (one - other).norm() <= tolerance * one.norm() for one, other in compared)


@contextlib.contextmanager
def buffers_kept(*modules: Any) -> Iterator[None]:
    """For passes that are not to count, as in batch norm's statistics."""
    layers = [layer for module in modules if isinstance(module, nn.Module) for layer in module.modules()]
    buffers = [(layer, name, buffer) for layer in layers for name, buffer in layer.named_buffers(recurse=False)]
    kept = [(*found, found[2].clone()) for found in buffers if not nn.parameter.is_lazy(found[2])]
    try:
        yield
    finally:
        with torch.no_grad():
            for layer, name, buffer, before in kept:
                setattr(layer, name, buffer.copy_(before) if buffer.shape == before.shape else before)
        torch.clear_autocast_cache()  # Or the real pass would reuse weights that were cast without gradients.


@contextlib.contextmanager
def without_trace(model: nn.Module, loss_func: Any, device: torch.device) -> Iterator[None]:
    with randomness.aside(0, device), buffers_kept(model, loss_func), torch.compiler.set_stance("force_eager"):
        yield
