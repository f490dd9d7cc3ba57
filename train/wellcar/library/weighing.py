"""Make the losses of a batch's parts, on micro-batches and ranks, add up to the loss of the whole."""

import contextlib
import copy
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from wellcar.base import console
from wellcar.base.errors import UserError
from wellcar.engine import randomness
from wellcar.engine.batches.dataset import MicroBatch, RankBatch
from wellcar.engine.batches.rows import NoRows, Rows, is_time_first
from wellcar.engine.counting import Term, Watcher
from wellcar.engine.device import evaluating
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import count_bytes, map_tensors, tensors_in
from wellcar.engine.task import Loss
from wellcar.library import joining
from wellcar.library.calls import Call, Caller

# What the first batch's check may hold of outputs, and how many samples it may give the network at once.
_CHECKED_BYTES, _CHECKED_SAMPLES = 64 << 20, 4
_SAY_SO = "If it is a mean over one kind of thing, return wellcar.Loss(value, count)."
_DECLARED = Term("mean", source="user")


@dataclass(slots=True)
class _Share:
    """One rank's batch, of a step that has `samples` on all ranks."""

    whole: Any
    parts: list[MicroBatch]
    samples: int
    first: "_FirstPass | None" = None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


@dataclass(slots=True)
class Piece:
    """What the loop is given in place of a micro-batch."""

    weigher: "Weigher"
    share: _Share
    index: int


class _FirstPass(NamedTuple):
    """What the pass for the joined outputs leaves for the second. A rank with only fillers has no loss."""

    outputs: list[Any]
    randoms: list[dict[str, Any]]
    """Before each part, and after the loss."""
    loss: Loss | None
    gradients: list[torch.Tensor | None]


class _Verdict(NamedTuple):
    term: Term
    adds_up: bool | None = None
    unjoinable: str = ""


class Weigher:
    """There is one for each loader."""

    def __init__(self, caller: Caller, rows: Rows, world: World, limit: int | None, trains: bool) -> None:
        self._caller, self._rows, self._world, self._limit, self._trains = caller, rows, world, limit, trains
        self._splits = bool(limit) or world.size > 1
        self._sums = getattr(caller.loss_func, "reduction", None) == "sum"
        self._watches, self._has_warned = True, False
        self.counted = False
        """Whether the first batch's loss was a mean over things that a part may have none of."""
        self.joins: bool | None = None if self._splits else False
        """Whether the loss is taken on the micro-batches' joined outputs. The first batch decides."""

    def pieces(self, whole: Any, given: RankBatch) -> RankBatch:
        share = _Share(whole, given.micro_batches, given.samples)
        parts = [MicroBatch(Piece(self, share, index), part.size) for index, part in enumerate(share.parts)]
        return RankBatch(parts, given.samples)

    def loss(self, model: nn.Module, piece: Piece) -> Loss:
        share = piece.share
        if self.joins is None:
            self._decide(model, share)
        if self.joins and len(share.parts) > 1 and not piece.index:
            share.first = self._first_pass(model, share)
        if share.first:
            return self._joined_loss(model, share, piece.index)
        batch, size = share.parts[piece.index]
        call = self._caller.prepare(model, batch)
        if not self._watches:
            loss, is_declared = self._caller.score(call.run(model), call)
            return self._as_sum(loss, size, size) if self._sums and not is_declared else loss
        loss, term = self._measure(self._caller, model, call, batch, size)
        if self._trains and not self._splits:
            # The count then matters only for the epoch's mean, and is not worth its time while it is the samples.
            self._watches = term.count is not None and (not term.by_samples or int(term.count) != size)
            self._sums = self._is_sum(term)
        elif size and loss.count is None and term is not _DECLARED and not self._is_sum(term):
            if self.counted:  # A zero is the user's guard for a part with nothing to count.
                loss = loss._replace(count=size * loss.value.any())
            # Reading the count waits for the device.
            if not self._has_warned and (loss.count if self.counted else not term.by_samples):
                self._warn(f"The loss is no plain mean, and its parts are weighted by their samples. {_SAY_SO}")
        return self._as_sum(loss, size, share.samples) if self._is_sum(term) else loss

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            console.warn(message)

    def _measure(
        self, caller: Caller, model: nn.Module | None, call: Call, batch: Any, size: int, output: Any = None
    ) -> tuple[Loss, Term]:
        """The loss with its count. The network is run, unless its `output` is given."""
        is_own = caller.loss_func is None
        if model is not None and not is_own:
            output = call.run(model)
        with Watcher(size, _items(call.target, batch, size)) as watcher:
            loss, is_declared = caller.score(call.run(model) if model is not None and is_own else output, call)
        if is_declared:
            return loss, _DECLARED
        term = watcher.term(loss.value)
        could_warn = self._splits and not (self.joins or self._has_warned)
        if could_warn and term.kind == "other" and watcher.has_ignored():
            term = term._replace(by_samples=False)
        return loss._replace(count=term.count if term.kind == "mean" and not self._sums else None), term

    def _is_sum(self, term: Term) -> bool:
        return term is not _DECLARED and (self._sums or (term.kind == "sum" and term.declared))

    def _is_known(self, term: Term) -> bool:
        return term.kind == "mean" or self._is_sum(term)

    def _as_sum(self, loss: Loss, size: int, samples: int) -> Loss:
        """Reported as a mean, with the gradient of the sum. The loop weights it by `size` out of `samples`."""
        value, size = loss.value, max(1, size)
        change = value - value.detach()
        return loss._replace(value=value.detach() / size + (change if samples == size else change * (samples / size)))

    def _joined_loss(self, model: nn.Module, share: _Share, index: int) -> Loss:
        """The network runs twice: for the loss, and then to carry that loss's gradient back."""
        assert share.first
        first, (batch, size) = share.first, share.parts[index]
        call, output = self._caller.prepare(model, batch), first.outputs[index]
        if self._trains:
            randomness.restore(first.randoms[index], self._world.device)
            output = call.run(model)
        if not size:
            loss = self._measure(self._caller, None, call, batch, size, output)[0]
        else:
            assert first.loss
            value, fraction = first.loss.value.detach(), size / share.size
            if self._trains:
                start = sum(part.size for part in share.parts[:index])
                value = value + joining.carrying(first.gradients, output, start, start + size) / fraction
            if self._trains and index == 0:  # For the parameters that the loss function uses itself.
                value = value + (first.loss.value - first.loss.value.detach()) / fraction
            count = None if first.loss.count is None else first.loss.count * fraction
            loss = Loss(value, count, self._caller.scored(output), call.target)
        if self._trains and index == len(share.parts) - 1:
            randomness.restore(first.randoms[-1], self._world.device)
        return loss

    def _first_pass(self, model: nn.Module, share: _Share) -> _FirstPass | None:
        """None if this batch's outputs cannot be joined after all: the check saw the network in evaluation mode."""
        device = self._world.device
        outputs, randoms, loss, gradients = [], [], None, []
        with joining.buffers_kept(model if self._trains else None), torch.set_grad_enabled(self._trains):
            for part in share.parts:
                randoms.append(randomness.capture(device))
                outputs.append(self._output(model, part.batch))
        if sizes := [part.size for part in share.parts if part.size]:
            try:
                joined = joining.join(outputs[: len(sizes)], sizes, torch.is_autocast_enabled(device.type))
                loss, term = self._whole_loss(self._caller, model, share.whole, share.size, joined)
            except torch.OutOfMemoryError:
                raise
            except (NoRows, RuntimeError, ValueError, IndexError) as fault:  # A fault of the loss's own comes again.
                why = fault if isinstance(fault, NoRows) else f"the loss function raises {fault!r} on them"
                self._warn(f"The outputs cannot be joined, since {why}. Each micro-batch has its own loss. {_SAY_SO}")
                randomness.restore(randoms[0], device)
                return None
            loss = self._as_sum(loss, share.size, share.samples) if self._is_sum(term) else loss
            gradients = joining.gradients_of(loss.value, joined) if self._trains else []
        return _FirstPass(outputs, [*randoms, randomness.capture(device)], loss, gradients)

    def _output(self, model: nn.Module, batch: Any) -> Any:
        """A network may change its input."""
        return joining.kept(self._caller.prepare(model, map_tensors(batch, torch.clone)).run(model))

    def _whole_loss(self, caller: Caller, model: nn.Module, batch: Any, size: int, joined: Any) -> tuple[Loss, Term]:
        """Raises NoRows."""
        start, call = joining.now(), caller.prepare(model, map_tensors(batch, torch.clone))
        # A leaf may not be changed in place.
        loss, term = self._measure(caller, None, call, batch, size, map_tensors(joined, torch.clone))
        if not isinstance(loss.value, torch.Tensor) or loss.value.numel() != 1:
            raise UserError("The loss must be a tensor of one number, the batch's mean, or a wellcar.Loss.")
        joining.check_made_since(start, loss.value)
        return loss, term

    def _decide(self, model: nn.Module, share: _Share) -> None:
        """Every rank must call this. What torch's own losses are a mean over is always known."""
        verdict = None
        if share.size and not self._caller.by_torch:
            self._caller.prepare(model, share.parts[0].batch)
            with joining.without_trace(model, self._caller.loss_func, self._world.device), evaluating(model):
                verdict = self._check(model, share)
        found = (False, False, "", False)
        if verdict and verdict.term is not _DECLARED:
            known = self._is_known(verdict.term)
            differs = verdict.adds_up is False or not (known or verdict.term.by_samples)
            found = (not (known and verdict.adds_up), differs, verdict.unjoinable, verdict.term.count is not None)
        doubtful, differs, unjoinable, self.counted = map(max, zip(*self._world.everyones(found), strict=True))
        if self._limit and differs and unjoinable:
            raise _cannot_split(f"is not the mean of its parts' losses, and {unjoinable}")
        self.joins = bool(self._limit and doubtful and not unjoinable)
        self.counted &= not (self.joins or differs)
        if self.joins and self._trains:
            console.say(
                "The loss may not be the mean of the micro-batches' losses, so it is taken on their joined outputs. "
                f"That costs a second forward pass. {_SAY_SO}"
            )
        self._has_warned = differs and not self.joins
        if differs and self._world.size > 1 and self._trains:
            console.warn(
                "The loss of a batch is not the mean of its parts' losses. Each rank takes it on its own samples, as "
                f"in any DDP program, so the result depends on the number of ranks. {_SAY_SO}"
            )

    def _check(self, model: nn.Module, share: _Share) -> _Verdict | None:
        """Compare the loss of the first samples with that of two parts of them. None if even that fails."""
        caller, device = copy.copy(self._caller), self._world.device
        caller.loss_func = copy.copy(caller.loss_func)  # It may count its calls.
        joined, unjoinable = None, "the network computes it itself"
        size = min(share.size, _CHECKED_SAMPLES)
        if caller.loss_func is not None:
            try:
                with torch.set_grad_enabled(self._trains or bool(self._limit)):
                    (joined, size), unjoinable = self._first_outputs(caller, model, share), ""
            except NoRows as fault:
                unjoinable = str(fault)
        outputs, terms = Rows("output", collated_by_torch=True), []

        def score(start: int, stop: int) -> Loss:
            batch = share.whole if stop - start == share.size else self._rows.cut(share.whole, share.size, start, stop)
            batch = map_tensors(batch, torch.clone)
            call, count = caller.prepare(model, batch), stop - start
            with torch.set_grad_enabled(joined is not None):
                output = None if joined is None else map_tensors(outputs.cut(joined, size, start, stop), torch.clone)
                loss, term = self._measure(caller, model if joined is None else None, call, batch, count, output)
                terms.append(term)
                return loss._replace(value=loss.value.reshape(()) / (count if self._is_sum(term) else 1))

        is_half = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
        # On a GPU, convolutions round to TF32, and their kernel may depend on the number of samples.
        is_half |= joined is None and device.type == "cuda"
        adds_up = None
        # A part may be too small for the user's code. Any other fault comes again in the real pass.
        with contextlib.suppress(Exception), torch.autocast(device.type, enabled=False), torch.enable_grad():
            adds_up = joining.adds_up(score, size, joined, is_half)
        if not terms:
            return None if unjoinable else _Verdict(Term("other"))
        return _Verdict(terms[0], adds_up, unjoinable)

    def _first_outputs(self, caller: Caller, model: nn.Module, share: _Share) -> tuple[Any, int]:
        """Joined, with the number of their samples. Raises NoRows."""
        outputs: list[Any] = []
        sizes: list[int] = []
        for batch, size in itertools.takewhile(lambda part: part.size, share.parts):
            if len(sizes) < 2 or count_bytes(outputs) < _CHECKED_BYTES:
                outputs.append(self._output(model, batch))
                sizes.append(size)
        joined, size = joining.join(outputs, sizes, widen=True), sum(sizes)
        try:
            # An output with time first, or one of similarities, may only happen to have a row for each sample.
            if share.size > 1 and any(tensor.shape[:2] == (sizes[0],) * 2 for tensor in tensors_in(outputs[0])):
                other = sizes[0] - 1 or 2
                output = self._output(model, self._rows.cut(share.whole, share.size, 0, other))
                joining.join([outputs[0], output], [sizes[0], other], widen=False)
            whole = share.whole if size == share.size else self._rows.cut(share.whole, share.size, 0, size)
            self._whole_loss(caller, model, whole, size, joined)
        except NoRows:
            raise
        except Exception:  # The user's code may need training mode. Any other fault comes again in the real pass.
            pass
        return joined, size


def _items(target: Any, batch: Any, size: int) -> int | None:
    """How many things have a target, if those are not the samples."""
    if isinstance(nodes := getattr(target, "num_nodes", None), int):
        return nodes
    if isinstance(target, torch.Tensor) and target.ndim and len(target) != size and not is_time_first(batch, size):
        return len(target)
    return None


def _cannot_split(why: str) -> UserError:
    return UserError(f"micro_batch_size would change the result: the loss {why}. {_SAY_SO} Or leave that setting out.")
