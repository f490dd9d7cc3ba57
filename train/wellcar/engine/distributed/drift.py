"""Notice weights that the ranks train apart, because something changes them that the ranks do not average."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.optimizers import parameters_of

# Of a tensor's largest value. Hosts with different processors round an optimizer's step differently.
_TOLERANCE = 1e-4
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_FIX = "Return every optimizer from Task.optimizer, in a dict, and step them in Task.train_step(run, batch)."


class Drift:
    def __init__(self, parallel: Parallel, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._parallel, self._world, self._known = parallel, parallel.world, list(optimizers)
        self._strangers: weakref.WeakKeyDictionary[torch.optim.Optimizer, None] = weakref.WeakKeyDictionary()
        self._warned: set[str] = set()

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """Note the optimizers that the user's code steps. Only here, since a global hook slows every optimizer."""
        return register_optimizer_step_pre_hook(self._note) if self._world.size > 1 else contextlib.nullcontext()

    def check(self, step: int, callbacks: Sequence[object]) -> None:
        """Every rank must call this. It waits for the device."""
        parallel, world = self._parallel, self._world
        if world.size == 1:
            return
        named = {} if parallel.sharded else self._replicated()
        own = checksums(named), self._unknown([parallel.task, *callbacks])
        sums, unknown = zip(*world.everyones(own), strict=True)
        stepped = {parameter for optimizer in self._strangers for parameter in parameters_of(optimizer)}
        for name in _unequal(sums):
            parameter = named[name]
            if name in self._warned:
                continue
            apart, trained = world.any(self._is_apart(parameter), parameter.requires_grad or parameter in stepped)
            if apart and trained:
                raise UserError(
                    f"{name} differs between the ranks at step {step}, so they train different models. Something "
                    f"changes it on each rank by itself, such as a callback with an optimizer of its own. {_FIX} "
                    "What is trained must be an nn.Parameter, and any other change to it the same on every rank."
                )
            if apart:
                self._warn(name, f"The frozen {name} differs between the ranks. Only rank 0's is saved.")
        for name in _unequal(unknown):
            self._warn(
                name,
                f"{name} is trained outside the model, so each rank trains it on its own samples, and their copies "
                f"have drifted apart. Make it a part of the model. {_FIX}",
            )

    def _note(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in self._known:
            self._strangers[optimizer] = None

    def _replicated(self) -> dict[str, nn.Parameter]:
        outside = {f"The optimizer's parameter {index}": one for index, one in enumerate(self._parallel.outside)}
        return dict(self._parallel.model.named_parameters()) | outside

    def _unknown(self, owners: Sequence[object]) -> dict[str, int]:
        """A checksum of each module that is not the model's, and that a stranger steps."""
        ours = {*self._parallel.model.parameters(), *self._parallel.outside}
        found = {}
        for optimizer in self._strangers:
            theirs = [one for one in parameters_of(optimizer) if isinstance(one, nn.Parameter) and one not in ours]
            if theirs:
                sums = checksums({str(index): parameter for index, parameter in enumerate(theirs)})
                found[_name(theirs[0], optimizer, owners)] = sum(sums.values())
        return found

    def _is_apart(self, parameter: nn.Parameter) -> bool:
        own = parameter.detach().cpu()
        first = self._world.broadcast_tensor(own)
        tolerance = max(_TOLERANCE, 2 * torch.finfo(own.dtype).eps)
        return bool((own - first).abs().max() > tolerance * first.abs().max())

    def _warn(self, name: str, message: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            console.warn(message)


def explain_stray_pass(error: RuntimeError) -> None:
    """DDP takes a parameter that any backward pass has reached for one that the step uses."""
    if "gradient which is undefined, but still allreduced" in str(error):
        raise UserError(
            "A backward pass outside the step, such as a callback's, reached parameters that the loss does not train. "
            f"Each rank would train those by itself. {_FIX}"
        ) from None


def _unequal(by_rank: Sequence[dict[str, int]]) -> list[str]:
    """Of the names that every rank has. What only some ranks train, such as a probe on rank 0, is theirs."""
    shared = (name for name in by_rank[0] if all(name in sums for sums in by_rank))
    return [name for name in shared if len({sums[name] for sums in by_rank}) > 1]


def checksums(named: dict[str, Any]) -> dict[str, int]:
    """Sums of the bits as integers, which come out the same in any order. Sharded and packed weights have none."""
    sums = {}
    for name, parameter in named.items():
        is_plain = type(parameter) in (nn.Parameter, torch.Tensor) and parameter.layout == torch.strided
        if is_plain and parameter.is_floating_point():
            bits = parameter.detach().view(_INTEGERS.get(parameter.itemsize, torch.int64))
            sums[name] = bits.sum(dtype=bits.dtype).long()
    if not sums:
        return {}
    device = next(iter(sums.values())).device
    return dict(zip(sums, torch.stack([one.to(device) for one in sums.values()]).tolist(), strict=True))


def _name(parameter: nn.Parameter, optimizer: torch.optim.Optimizer, owners: Sequence[object]) -> str:
    for owner in owners:
        for attribute, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, nn.Module) and parameter in set(value.parameters()):
                return f"{type(owner).__name__}.{attribute}"
    return f"The module that an optimizer of type {type(optimizer).__name__} steps"
