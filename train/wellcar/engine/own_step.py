"""A task's own `train_step`. It is plain PyTorch, and what the default step does is done around its calls.

Between those calls the gradients are the true ones: averaged over the ranks, and without fp16's loss scale.
"""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from wellcar.base.errors import JobError, UserError
from wellcar.engine import shortcuts
from wellcar.engine.batches.dataset import MicroBatch, RankBatch
from wellcar.engine.device import AUTOCAST_TYPES, is_out_of_memory
from wellcar.engine.distributed.averaging import Averaging, Stamps, from_first_rank
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.distributed.replicas import leaves_of, training_buffers
from wellcar.engine.optimizers import parameters_of, with_name
from wellcar.engine.step import FP16_CLOSURE, Stepper, Taken, uses_cuda_graphs, weigh
from wellcar.engine.step_choice import NAME, takes_own_step, warn_if_left_alone
from wellcar.engine.task import Loss, Run
from wellcar.settings.schema import Settings

_END = "returns"
_TAKEN_NAMES = {"step", "lr", "batch_loss", "total_loss", "secs_time_per_epoch", "samples_per_sec", "tokens_per_sec"}


def choose_stepper(parallel: Parallel, optimizers: Mapping[str, Optimizer], settings: Settings) -> Stepper:
    if takes_own_step(parallel.task, optimizers):
        return OwnStepper(parallel, optimizers, settings)
    warn_if_left_alone(parallel.task)
    return Stepper(parallel, optimizers, settings)


class OwnStepper(Stepper):
    is_own = True

    def __init__(self, parallel: Parallel, optimizers: Mapping[str, Optimizer], settings: Settings) -> None:
        self._method = f"{type(parallel.task).__name__}.{NAME}"
        if parallel.sharded:
            raise UserError(f"{self._method} does not work with strategy {settings.strategy}. Use ddp.")
        if uses_cuda_graphs(settings):
            raise UserError(
                f"{self._method} does not work with compile_mode {settings.compile_mode}, whose CUDA graphs write "
                "each pass's results over the last one's. Use default or max-autotune-no-cudagraphs."
            )
        super().__init__(parallel, optimizers, settings)
        self.kept = {"own_step": self}
        places = [*map(_stepping, optimizers), _END]
        self._averaging = Averaging(self._world, places) if self._world.size > 1 else None
        self._buffers_travel = bool(self._averaging and training_buffers(parallel.model))
        self._spent = Stamps()
        self._hooked: set[nn.Parameter] = set()
        self._names: list[str] = []
        self._micro_batch: MicroBatch | None = None
        """Of the step that is running."""
        self._count: float | torch.Tensor | None = None
        self._scaling = self._updating = False
        for name, optimizer in optimizers.items():
            self._take_over(name, optimizer)

    @property
    def can_retry(self) -> bool:
        return False  # An optimizer may have stepped already.

    def take(self, run: Run, share: RankBatch) -> Taken:
        if len(share.micro_batches) > 1:
            raise UserError(
                f"{self._method} gets a process's whole share of a batch, so it does not work with micro_batch_size. "
                "Leave that out, and lower batch_size or split the batch in train_step."
            )
        self.pace.loaded(share)
        self.parallel.follow_training()
        micro_batch = share.micro_batches[0]
        if self._averaging or self.scaler:
            self._hook_parameters()
        if self._averaging:
            self._averaging.begin(self.parallel.parameters, micro_batch.size)
        if self._buffers_travel:
            from_first_rank(training_buffers(self.parallel.model))
        self._micro_batch = micro_batch
        try:
            with self._autocast(enabled=True):
                returned = getattr(self.parallel.task, NAME)(run, micro_batch.batch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise JobError(
                f"Out of memory in {self._method}, which has no micro-batches. Lower batch_size, set precision, "
                f"or use more GPUs. {error}"
            ) from None
        finally:
            self._micro_batch = None
        return self._report(self._losses(returned), micro_batch)

    def backward_from(self, loss: torch.Tensor | Loss, **options: Any) -> None:
        if self._micro_batch is None:
            super().backward_from(loss)
        value, self._count = (loss.value, loss.count) if isinstance(loss, Loss) else (loss, None)
        with self._autocast(enabled=False), self._counted(), self._scaled(value):
            (self.scaler.scale(value) if self.scaler else value).backward(**options)

    def state_dict(self) -> dict[str, Any]:
        """Gradients that no optimizer has stepped on may be waiting for a later batch. The others come back as zeros,
        since `zero_grad(set_to_none=False)` would leave those, and an optimizer passes over a None."""
        gradients, sparse = {}, []
        for index, parameter in enumerate(self.parallel.every_parameter()):
            if parameter.grad is not None:
                is_waiting = self._spent.has_changed(parameter)
                gradients[str(index)] = parameter.grad.detach().to_dense() if is_waiting else None
                sparse += [str(index)] * parameter.grad.is_sparse
        return {"gradients": gradients, "sparse": sparse, "names": self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._names = list(state["names"])
        for index, parameter in enumerate(self.parallel.every_parameter()):
            parameter.grad = None
            if str(index) not in state["gradients"]:
                continue
            saved = state["gradients"][str(index)]
            gradient = torch.zeros_like(parameter) if saved is None else torch.empty_like(parameter).copy_(saved)
            parameter.grad = gradient.to_sparse(1) if str(index) in state["sparse"] else gradient
            if saved is None:
                self._spent.stamp([parameter])

    def _take_over(self, name: str, optimizer: Optimizer) -> None:
        """A hook could not skip a step that fp16 has overflowed in, and runs twice in an optimizer's subclass."""
        plain = optimizer.step

        @functools.wraps(plain)
        def step(_: Optimizer, *arguments: Any, **options: Any) -> Any:
            if self._micro_batch is None or self._updating:
                return plain(*arguments, **options)
            self._updating = True
            try:
                with self._autocast(enabled=False):
                    return self._step(name, plain, *arguments, **options)
            finally:
                self._updating = False
                self._spent.stamp(parameters_of(optimizer))

        # A method, since torch's schedulers wrap it in turn.
        optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]

    def _step(self, name: str, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        optimizer = self.optimizers[name]
        self._meet(_stepping(name))
        if callable(options.get("closure")):
            return plain(*arguments, **options | {"closure": self._shared(name, options["closure"])})
        if arguments and callable(arguments[0]):
            return plain(self._shared(name, arguments[0]), *arguments[1:], **options)
        parameters = parameters_of(optimizer)
        if not (self.scaler and any(parameter.grad is not None for parameter in parameters)):
            self._clip(name)
            return plain(*arguments, **options)
        # The scaler looks for an overflow as it unscales. The scale is a power of two, so no bit changes.
        _multiply_gradients(parameters, self._scale())
        self.scaler.unscale_(optimizer)
        self._clip(name)
        result = self.scaler.step(optimizer, *arguments, **options)
        self.scaler.update()
        return result

    def _shared(self, name: str, closure: Callable[[], Any]) -> Callable[[], Any]:
        """A line search decides by the loss, so every rank must be given the same."""
        if self.scaler:
            raise UserError(FP16_CLOSURE)

        def evaluate() -> Any:
            self._count = None
            with self._autocast(enabled=True):
                loss = closure()
            self._meet(_stepping(name))
            self._clip(name)
            if loss is None or not self._averaging:
                return loss
            assert self._micro_batch
            value = torch.as_tensor(loss, device=self._world.device).detach().reshape(())
            _, count = weigh(Loss(value, self._count), self._micro_batch)
            sums = torch.stack([torch.where(count > 0, value.double() * count, 0), count.double()])
            dist.all_reduce(sums)
            return (sums[0] / torch.where(sums[1] > 0, sums[1], 1)).to(value.dtype)

        return evaluate

    def _clip(self, name: str) -> None:
        if self._clip_norm:
            norm = torch.nn.utils.clip_grad_norm_(parameters_of(self.optimizers[name]), self._clip_norm)
            self._norms[with_name("grad_norm", name)] = norm

    def _meet(self, place: str) -> None:
        if self._averaging:
            self._averaging.meet(place)

    def _hook_parameters(self) -> None:
        """Frozen ones too, since a step may freeze and unfreeze as it goes."""
        for parameter in self.parallel.parameters:
            if parameter in self._hooked or nn.parameter.is_lazy(parameter):
                continue
            if parameter.is_floating_point() or parameter.is_complex():
                self._hooked.add(parameter)
                was_trained, parameter.requires_grad = parameter.requires_grad, True
                parameter.register_post_accumulate_grad_hook(self._accumulated)
                parameter.requires_grad = was_trained

    def _accumulated(self, _: torch.Tensor) -> None:
        if self._micro_batch is None:
            return
        if self.scaler and not self._scaling:
            raise UserError(
                f"With precision fp16, {self._method} must call run.backward(loss) in place of loss.backward(). "
                "That scales the loss, without which small gradients become zero."
            )
        if self._averaging:
            self._averaging.accumulated()

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        if self._averaging:
            self._averaging.count = self._count
        yield
        if self._averaging:
            self._averaging.count = None

    @contextlib.contextmanager
    def _scaled(self, loss: torch.Tensor) -> Iterator[None]:
        """Gradients that the pass adds to must have its scale. A reentrant checkpoint hides some from the graph."""
        if not self.scaler:
            yield
            return
        scale, self._scaling = self._scale(), True
        reached = leaves_of(loss).union(self.parallel.parameters)
        _multiply_gradients(reached, scale)
        yield
        for gradient in _multiply_gradients(reached, scale.reciprocal()):
            # Clipping by value would turn an infinity into a number, and hide the overflow from the step.
            gradient.nan_to_num_(math.nan, math.nan, math.nan)
        self._scaling = False

    def _autocast(self, enabled: bool) -> contextlib.AbstractContextManager[Any]:
        if self.precision not in AUTOCAST_TYPES:
            return contextlib.nullcontext()
        # Its cache would keep the casts of weights that have since been stepped.
        return torch.autocast(self._world.device.type, AUTOCAST_TYPES[self.precision], enabled, cache_enabled=False)

    def _losses(self, returned: Any) -> dict[str, Loss]:
        named = dict(returned) if isinstance(returned, Mapping) and returned else {"loss": returned}
        losses = {}
        for name, item in named.items():
            if not isinstance(name, str) or not name or name in _TAKEN_NAMES or name.startswith(("val_", "test_")):
                raise UserError(f"{self._method} returned a loss named {name!r}. Give it a name that is not wellcar's.")
            value, count = (item.value, item.count) if isinstance(item, Loss) else (item, None)
            if isinstance(value, int | float):
                value = torch.full((), value, device=self._world.device)
            if not isinstance(value, torch.Tensor) or value.numel() != 1:
                got = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
                raise UserError(
                    f"{self._method} must return a tensor of one number, a wellcar.Loss, or a dict of those by name. "
                    f"Got {got} as {name}."
                )
            losses[name] = Loss(value.detach().reshape(()).to(self._world.device), count)
        return losses

    def _report(self, losses: Mapping[str, Loss], micro_batch: MicroBatch) -> Taken:
        """The means over all ranks. A name that a step leaves out has a count of 0."""
        new = [name for name in losses if name not in self._names]
        if self._averaging and self._averaging.meet(_END, flag=bool(new)):
            new = list(dict.fromkeys(name for names in self._world.everyones(new) for name in names))
        self._names = [*self._names, *new]
        zero = torch.zeros((), device=self._world.device)
        pairs = [weigh(losses[name], micro_batch) if name in losses else (zero, zero) for name in self._names]
        sums = torch.stack([number for pair in pairs for number in pair])
        if self._averaging:
            dist.all_reduce(sums)
        totals, counts = sums[0::2], sums[1::2]
        means = totals / torch.where(counts > 0, counts, 1)
        named = dict(zip(self._names, zip(means, counts, strict=True), strict=True))
        loss, count = named.pop("loss", None) or (means.sum(), counts.max())
        return Taken(loss, count, named)


def _stepping(name: str) -> str:
    return f"steps the optimizer {name}".strip()


def _multiply_gradients(parameters: Iterable[torch.Tensor], factor: torch.Tensor) -> list[torch.Tensor]:
    """Through `data`, so that it does not count as a change of theirs. Returns those that it changed in place."""
    dense = []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse or parameter.device != factor.device:
            parameter.grad = parameter.grad * factor.to(parameter.device)
        else:
            dense.append(parameter.grad.data)
    if dense:
        shortcuts.multiply(dense, factor)
    return dense
