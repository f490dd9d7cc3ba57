"""Find out what a loss is a mean over, by watching the torch functions that make it.

The parts of a batch, on micro-batches or ranks, must be weighted by that number for their mean to be the batch's.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from wellcar.base import console
from wellcar.engine.task import Loss

_BY_CLASS = ("cross_entropy", "nll_loss")
_SELECTS = ("masked_select", "nonzero", "argwhere")
_KEEPS = ("neg", "float", "double", "to", "type_as", "clone", "contiguous", "squeeze", "view", "reshape", "mean", "sum")
_READS = ("item", "int", "float")
_CLAMPS = ("clamp", "clamp_min", "clip")
_DIVIDES = ("div", "truediv", "itruediv", "divide", "true_divide")
_MULTIPLIES = ("mul", "rmul", "imul", "multiply")
_ADDS = ("add", "radd", "iadd", "sub", "rsub", "isub")
# What is added to a divisor only to keep it from being zero.
_EPSILON = 1e-4


class Term(NamedTuple):
    """How one number depends on the batch."""

    kind: Literal["constant", "mean", "sum", "divisor", "other"]
    count: float | torch.Tensor | None = None  # type: ignore[assignment]
    """What a mean is over, or a divisor counts. None is the samples."""
    by_samples: bool = True
    """Whether each mean in it is over the samples, as long as no target is ignored."""
    source: object = None
    """Means with equal sources have equal counts."""
    declared: bool = False
    """Whether a sum comes from `reduction="sum"`. Any other may be a sum of means."""


_CONSTANT = Term("constant")


class Watcher(TorchFunctionMode):
    """It reads no value while it watches, so it does not wait for the device."""

    def __init__(self, samples: int, items: int | None = None) -> None:
        """`items` is the length of a target that has a row for something else, such as each node of the graphs."""
        super().__init__()
        self._samples, self._items = samples, items
        self._selected = self._pooled = False
        self._held: list[Any] = []
        self._classes: list[torch.Tensor] = []
        self._read: float | None = None
        # The tensors are kept, so that their ids stay their own.
        self._terms: dict[int, tuple[torch.Tensor, Term]] = {}
        self._compiled: list[tuple[torch.Tensor, Term]] = []

    def term(self, value: Any) -> Term:
        """How the watched code made `value`."""
        found = self._term(value)
        return Term("other") if found.kind == "constant" else found

    def has_ignored(self) -> bool:
        """Whether a loss with one class for each sample left any out. This alone waits for the device."""
        return any(int(count) != self._samples for count in self._classes)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            result = func(*args, **kwargs)
            by_class = func is torch.nn.functional.cross_entropy or func is torch.nn.functional.nll_loss
            if by_class and kwargs.get("reduction", "mean") == "mean" and not args[1].is_floating_point():
                self._compiled.append((result, self._by_class(args[1], kwargs, None)))
            return result
        name = getattr(func, "__name__", "").strip("_")
        if name in _DIVIDES and len(args) == 2 and self._term(args[0]).kind == "sum" and self._counts(args[1]):
            # A part of a batch may have nothing to count, and 0 / 0 would make all the gradients NaN.
            result = func(args[0], torch.where(args[1] == 0, 1, args[1]), **kwargs)
        else:
            result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            self._selected |= name in _SELECTS or name == "where"
            if name in _READS and self._counts(args[0]):
                self._read = result
        elif result.ndim == 0:
            try:
                term = self._derive(name, args, kwargs)
            except RuntimeError:  # Inside vmap or torch.func.grad, a tensor has no memory of its own.
                term = Term("other")
            self._terms[id(result)] = result, term
        elif _selects(name, args):
            self._selected, self._read = True, result.numel()  # Its length may be read, which this does not see.
        elif name == "mean" and args and result.shape[:1] != args[0].shape[:1]:
            self._pooled = True  # A sum may from here on be one of means.
        return result

    def _term(self, value: Any) -> Term:
        if not isinstance(value, torch.Tensor):
            return Term("other") if isinstance(value, list | tuple) and value else _CONSTANT
        if known := self._terms.get(id(value)):
            return known[1]
        for tensor, term in self._compiled:
            if tensor is value:
                return term
        # A number with a history was made where this could not see, as in compiled code.
        return Term("other") if value.ndim or value.grad_fn else _CONSTANT

    def _counts(self, value: Any) -> bool:
        return self._term(value).kind in ("sum", "divisor") and not value.requires_grad

    def _derive(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Term:
        if args and isinstance(args[0], torch.Tensor) and args[0].ndim:
            return self._reduced(name, args, kwargs)
        terms = [self._term(one) for one in args]
        named = [self._term(one) for one in kwargs.values()]
        if all(term.kind == "constant" for term in terms + named):
            return _CONSTANT
        found = None
        if terms and name in _KEEPS:
            found = terms[0]
        elif terms and name in _CLAMPS and self._counts(args[0]) and len(args) < 3 and kwargs.get("max") is None:
            least = args[1] if len(args) > 1 else kwargs.get("min")
            found = self._as_divisor(args[0]) if isinstance(least, int | float) and least <= 1 else None
        elif len(args) == 2:
            found = self._combined(name, *args)
        return found or Term("other", by_samples=all(term.by_samples for term in terms + named))

    def _reduced(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Term:
        """torch's losses pass their options on by name."""
        reduction = kwargs.get("reduction", name)
        if kwargs.get("size_average") is False:
            reduction = "sum"
        if reduction in ("sum", "count_nonzero"):
            return Term("sum", declared="reduction" in kwargs)
        if name == "nanmean":
            return Term("mean", (~args[0].isnan()).sum(), False, object())
        if reduction not in ("mean", "batchmean"):
            return Term("other")
        if name in _BY_CLASS and not args[1].is_floating_point():
            weight = kwargs.get("weight")
            self._held += [args[1], weight]
            source = args[1].data_ptr(), args[1].numel(), id(weight), kwargs.get("ignore_index")
            return self._by_class(args[1], kwargs, source)
        if name in ("mse_loss", "l1_loss") and kwargs.get("weight") is not None:
            return Term("mean", kwargs["weight"].detach().sum(), False, object())
        if name != "ctc_loss" and (self._selected or len(args[0]) == self._items):
            count = args[0].numel() if self._selected else self._items
            return Term("mean", count, False, object() if self._selected else "items")
        return Term("mean")

    def _by_class(self, target: torch.Tensor, options: Mapping[str, Any], source: object) -> Term:
        weight, ignored = options.get("weight"), options.get("ignore_index", -100)
        kept = target != ignored
        count = kept.sum() if weight is None else (weight.detach()[(target * kept).long()] * kept).sum()
        plain = weight is None and ignored == -100 and target.numel() == self._samples and not self._selected
        if plain and source:
            self._classes.append(count)
        return Term("mean", count, plain, source or "compiled")

    def _as_divisor(self, value: torch.Tensor) -> Term:
        term = self._term(value)
        return term if term.kind == "divisor" else Term("divisor", value.clone())

    def _combined(self, name: str, left: Any, right: Any) -> Term | None:
        first, second = self._term(left), self._term(right)
        if name in _DIVIDES:
            if first.kind == "sum" and self._counts(right) and not self._pooled:
                return Term("mean", self._as_divisor(right).count, False, id(right))
            if first.kind == "sum" and isinstance(right, int | float):
                if self._read is not None and right in (self._read, max(1, self._read)):
                    return Term("mean", self._read, False, "read")
                return Term("mean") if right == self._samples else None
            return first if first.kind == "mean" and second.kind == "constant" else None
        if first.kind == "constant":
            left, right, first, second = right, left, second, first
        if name in _MULTIPLIES and second.kind == "constant" and first.kind in ("mean", "sum"):
            return first._replace(declared=False)  # The factor may be one over a count.
        if name not in _ADDS:
            return None
        if second.kind == "constant" and first.kind == "mean":
            return first
        if isinstance(right, int | float) and abs(right) <= _EPSILON and first.kind == "sum":
            return self._as_divisor(left) if right and self._counts(left) else first
        if first.kind == second.kind == "sum":
            return first._replace(declared=first.declared or second.declared)
        same = first.kind == second.kind == "mean" and first.source == second.source != "compiled"
        return first if same else None


def _selects(name: str, args: Sequence[Any]) -> bool:
    """Whether the result's length depends on the values in a mask."""
    if name != "getitem":
        return name in _SELECTS
    parts = args[1] if isinstance(args[1], tuple) else [args[1]]
    return any(isinstance(part, torch.Tensor) and part.dtype == torch.bool for part in parts)


class Counter:
    """Gives a Task's loss the count that it left out. It is for batches that are split, over micro-batches or ranks."""

    def __init__(self) -> None:
        self._watching, self._has_counted = True, False

    def loss(self, compute: Callable[[], Loss], samples: int) -> Loss:
        """A loss that has a count, or is a plain mean over `samples`, is watched only once."""
        if not self._watching:
            return compute()
        with Watcher(samples) as watcher:
            loss = compute()
        term = watcher.term(loss.value)
        if loss.count is None and term.kind == "mean" and term.count is not None:
            self._has_counted = True
            return loss._replace(count=term.count)
        # A filler shows nothing about the samples, and a batch with no targets may take a way of its own.
        self._watching = self._has_counted or not samples
        if not self._watching and loss.count is None and (term.declared or not term.by_samples):
            what = "is a sum" if term.declared else "has a term that is a mean over something other than samples"
            console.warn(
                f"The task's loss {what}, but micro-batches and ranks are weighted by their samples. So the result "
                "depends on how a batch is split. Return a mean, as wellcar.Loss(value, count=...)."
            )
        return loss
