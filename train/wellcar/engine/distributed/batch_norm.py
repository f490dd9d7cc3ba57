"""Batch norm over all ranks' samples, for when each rank has too few of its own.

torch's SyncBatchNorm makes the host wait in every layer, runs only on GPUs, and would count fillers.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

FEWEST_SAMPLES = 16
"""With fewer, a batch's statistics are noisy enough to cost accuracy."""
# Their private base class is preferred while it exists, since lazy layers and other libraries' layers derive from it.
_PUBLIC_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, getattr(nn.modules.batchnorm, "_BatchNorm", _PUBLIC_NORMS))


def local_norms(model: nn.Module) -> list[nn.Module]:
    """The layers that take their statistics from this rank's samples alone."""
    norms = filter(is_batch_norm, model.modules())
    return [norm for norm in norms if norm.training and not isinstance(norm, nn.SyncBatchNorm)]


class SharedBatchNorm(TorchFunctionMode):
    """Takes over the function, not the layers, since libraries such as timm have layers of their own that call it."""

    def __init__(self, samples: int) -> None:
        """`samples` is how many this rank's batch counts for, which is none if it is a filler."""
        super().__init__()
        self._samples = samples

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # The compiler passes the arguments as the layer did, and eager torch passes this one by name.
        if func is functional.batch_norm and (args[5] if len(args) > 5 else kwargs.get("training")):
            return self._normalize(*args, **kwargs)
        return func(*args, **kwargs)

    # Ranks whose batches differ in shape get different graphs, which might order the collectives differently.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _normalize(
        self,
        values: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        own_variance, own_mean = torch.var_mean(values.float(), [0, *range(2, values.ndim)], correction=0)
        # In float64, since the variance is then found as a small difference of large numbers.
        own_variance, own_mean = own_variance.double(), own_mean.double()
        own = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean.square()])
        count, total, squares = _SumOverRanks.apply(own * (self._samples * values[0, 0].numel()))
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = [-1, *[1] * (values.ndim - 2)]
        normalized: torch.Tensor = values * scale.float().view(shape) + shift.float().view(shape)
        return normalized.to(values.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return _summed(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return _summed(gradients[0])


def _summed(tensor: torch.Tensor) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
