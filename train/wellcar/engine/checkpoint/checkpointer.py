"""Save named parts from every rank as one checkpoint, off the training thread, and give each rank its own back."""

import enum
import hashlib
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from wellcar.base.errors import Diverged, UserError
from wellcar.engine.checkpoint.format import Checkpoints
from wellcar.engine.checkpoint.writer import Writer
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import map_tensors, tensors_in
from wellcar.journal.writer import Journal
from wellcar.storage.history import History

_PLAIN = (str, bytes, bool, int, float, complex, type(None), torch.dtype, torch.device, torch.Size)


class Kind(enum.Enum):
    REPLICATED = enum.auto()
    """The same on every rank."""
    PER_RANK = enum.auto()
    UNKNOWN = enum.auto()
    """A user's. Each rank's is stored, but a tensor that equals rank 0's only once."""
    SHARDED = enum.auto()
    """Its tensors are gathered on rank 0. Only rank 0 is given it back, and the part deals it out."""
    CONSTANT = enum.auto()
    """On rank 0's CPU alone. It is replaced but never changed, so it is written without a copy."""


@dataclass(frozen=True)
class Part:
    kind: Kind
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]
    join: Callable[[], object] | None = None
    """For a rank that the checkpoint does not know. Default: it loads another rank's state."""

    @classmethod
    def of(cls, kind: Kind, stateful: Any) -> "Part":
        return cls(kind, stateful.state_dict, lambda state: stateful.load_state_dict(state))

    @classmethod
    def attribute(cls, kind: Kind, owner: object, name: str) -> "Part":
        return cls(kind, lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


class Checkpointer:
    """Every rank has one, and calls it alike. Rank 0's writes."""

    def __init__(
        self, parts: Mapping[str, Part], world: World, checkpoints: Checkpoints | None, journal: Journal | None
    ) -> None:
        self.checkpoints = checkpoints
        self._parts, self._world = parts, world
        on_gpu = world.device.type == "cuda"
        self._snapshot = Snapshot(world.is_main, pinned=on_gpu)
        self.writer = Writer(checkpoints, on_gpu)
        if journal and checkpoints:
            self.writer.history = History(journal.path, checkpoints.store)
            self.writer.on_stored = lambda file: journal.artifact(file, "checkpoint")

    def check_savable(self) -> None:
        """State that no checkpoint can hold must not show only when the training has been paid for."""
        Snapshot(keep=False).take(self._states(Kind.UNKNOWN))

    def state_dict(self) -> dict[str, Any]:
        """A whole copy on rank 0's CPU, which holds until the next call."""
        shared, users = self._states(Kind.REPLICATED, Kind.SHARDED), self._states(Kind.UNKNOWN)
        ranks, theirs = self._world.gather(self._states(Kind.PER_RANK)), self._gather_differences(users)
        if self.writer.holds_the_copy():
            self._snapshot.forget()
        self._world.barrier()  # Sharded ranks would otherwise wait for the last write in NCCL, which has a time-out.
        state = self._snapshot.take({**shared, **users, "ranks": ranks}) | self._states(Kind.CONSTANT)
        for rank, other in zip(state["ranks"][1:], theirs[1:], strict=True):
            rank |= _filled(other, [state[name] for name in users])
        return state

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Only rank 0 has the state. A part that it lacks stays as it is."""
        state, rank = state or {}, self._world.rank
        large = {
            name: state.get(name) for name, part in self._parts.items() if part.kind in (Kind.SHARDED, Kind.CONSTANT)
        }
        small = self._world.broadcast({name: value for name, value in state.items() if name not in large})
        ranks = small["ranks"]
        own = small | large | ranks[rank % len(ranks)]
        for name, part in self._parts.items():
            if part.join and rank >= len(ranks):
                part.join()
            elif name in own:
                part.load_state_dict(own[name])

    def make_way(self, step: int, for_store: bool, last: bool) -> bool:
        """Before `save`. False if this one must be left out, since a slow store still has the copy in memory."""
        return not self._world.any(not self.writer.make_way(step, for_store, last))[0]

    def save(self, step: int, check: Callable[[Mapping[str, Any]], None], began: float | None = None) -> None:
        """Training stands still only for the copy, or since it `began` to. `check` sees the copy, and may raise."""
        began = began or time.monotonic()
        state = self.state_dict()
        if self._world.is_main:
            self.writer.start(step, state, lambda: check(state), paused=time.monotonic() - began)

    def wait(self) -> None:
        """Until the last save is written, or the store has failed to take it. This raises what `check` raised."""
        self.writer.wait()

    def _states(self, *kinds: Kind) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items() if part.kind in kinds}

    def _gather_differences(self, states: Mapping[str, Any]) -> list[Any]:
        """A tensor that equals rank 0's comes without its data: an average of the weights is as large as the model."""
        if self._world.size == 1:
            return []
        unsharded = map_tensors(states, lambda tensor: torch.empty(0) if hasattr(tensor, "full_tensor") else tensor)
        copies = Snapshot(keep=True).take(unsharded)
        digests = [_digest(tensor) for tensor in tensors_in(copies)]
        alike = (own == first for own, first in zip_longest(digests, self._world.broadcast(digests)))
        return self._world.gather(map_tensors(copies, lambda tensor: tensor.to("meta") if next(alike) else tensor))


def _filled(nest: Any, first: Any) -> Any:
    """Put rank 0's tensors where `nest` has none. The file then holds each of them once."""
    pairs = zip_longest(tensors_in(nest), tensors_in(first))
    chosen = (theirs if own.is_meta else own for own, theirs in pairs)
    return map_tensors(nest, lambda _: next(chosen))


def _digest(tensor: torch.Tensor) -> tuple[object, ...]:
    content = tensor.to_dense().view(-1).view(torch.uint8).numpy()
    return tensor.dtype, tensor.shape, hashlib.sha256(content.data).digest()


class Snapshot:
    """Keeps its buffers from one `take` to the next: fresh memory costs more than the copy does."""

    def __init__(self, keep: bool, pinned: bool = False) -> None:
        """Ranks that do not `keep` the state still take part in gathering sharded tensors."""
        self._keep, self._pinned = keep, pinned
        self._buffers: dict[tuple[Any, ...], torch.Tensor] = {}

    def take(self, state: Mapping[str, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = self._copy(state, (), {})
        return copy

    def forget(self) -> None:
        """Leave the last copy to whoever has it."""
        self._buffers = {}

    def _copy(self, value: Any, path: tuple[Any, ...], tied: dict[Any, torch.Tensor]) -> Any:
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value.detach(), path, tied)
        if isinstance(value, Mapping):
            # A key that is a numpy number would be saved, and then refused by the load.
            return {self._copy(key, path, tied): self._copy(item, (*path, key), tied) for key, item in value.items()}
        if type(value) in _PLAIN:
            return value
        if isinstance(value, list | tuple | set):
            kind = list if isinstance(value, list) else set if isinstance(value, set) else tuple
            return kind(self._copy(item, (*path, index), tied) for index, item in enumerate(value))
        if isinstance(value, np.generic):
            return value.item()
        raise UserError(
            f"A checkpoint cannot hold the {type(value).__name__} at {'.'.join(map(str, path))}. "
            "Return only tensors, numbers, text, lists and dicts from state_dict()."
        )

    def _copy_tensor(self, tensor: Any, path: tuple[Any, ...], tied: dict[Any, torch.Tensor]) -> torch.Tensor | None:
        sharded = hasattr(tensor, "full_tensor")
        whole: torch.Tensor = tensor.full_tensor() if sharded else tensor
        if not self._keep:
            return None
        if whole.is_sparse:
            return whole.to("cpu", copy=True)
        # Tied weights are stored once.
        key = path if sharded else (whole.device, whole.data_ptr(), whole.shape, whole.stride(), whole.dtype)
        if key not in tied:
            buffer = self._buffers.get(path)
            if buffer is None or (buffer.shape, buffer.dtype) != (whole.shape, whole.dtype):
                buffer = self._buffers[path] = torch.empty(whole.shape, dtype=whole.dtype, pin_memory=self._pinned)
            tied[key] = buffer.copy_(whole)
        return tied[key]


def check_finite(weights: Mapping[str, Any], parameters: Collection[str], step: int) -> None:
    """A finite loss can still give a gradient that is not. Buffers are exempt: masks hold infinities."""
    for name in parameters:
        if name in weights and not _is_finite(weights[name]):
            raise Diverged(f"The weights in {name} are NaN or infinite at step {step}, so they were not saved.")


def _is_finite(weight: torch.Tensor) -> bool:
    # A sum is much the quicker, for the types that have one. It can overflow, so a second look decides.
    has_sum = weight.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    return bool((has_sum and weight.sum().isfinite()) or weight.isfinite().all())
