"""One optimizer step on one global batch. It never waits for the device, except once in an fp16 job."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from wellcar.base.errors import UserError
from wellcar.engine import shortcuts
from wellcar.engine.batches.dataset import MicroBatch, RankBatch
from wellcar.engine.device import autocast
from wellcar.engine.distributed.pace import Pace
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.optimizers import needs_closure, parameters_of
from wellcar.engine.task import Loss, Run
from wellcar.settings.schema import Settings

Count = int | float | torch.Tensor
FP16_CLOSURE = "An optimizer that takes a closure does not work with fp16's loss scale. Set precision to bf16 or fp32."


class Taken(NamedTuple):
    """A global batch's mean loss and the count that it covers, and the same of a task's further losses by name."""

    loss: torch.Tensor
    covers: Count
    named: Mapping[str, tuple[torch.Tensor, torch.Tensor]] = {}


def weigh(loss: Loss, micro_batch: MicroBatch) -> tuple[torch.Tensor, torch.Tensor]:
    """A micro-batch's summed loss, and its count."""
    value = loss.value.float()
    count = micro_batch.size if loss.count is None or not micro_batch.size else loss.count
    weight = count.to(value) if isinstance(count, torch.Tensor) else value.new_full((), count)
    # The mean over no tokens is NaN.
    return torch.where(weight > 0, value, 0) * weight, weight


class Stepper:
    is_own = False
    """Whether the step is the task's `train_step`."""

    def __init__(self, parallel: Parallel, optimizers: Mapping[str, torch.optim.Optimizer], settings: Settings) -> None:
        self.optimizers, optimizer = optimizers, next(iter(optimizers.values()))
        self.parallel, self.optimizer, self._world = parallel, optimizer, parallel.world
        self.precision = parallel.precision
        self.scaler = torch.amp.GradScaler(self._world.device.type) if self.precision == "fp16" else None
        self.usual_count: float | None = None if self.scaler else settings.batch_size
        """Divides each micro-batch's loss until the batch's real count is known. Only fp16 needs it to be close."""
        self._clip_norm, self._graphed = settings.clip_norm, uses_cuda_graphs(settings)
        self._norms: dict[str, Any] = {}
        self.kept: Mapping[str, Any] = {}
        """What else of the step belongs in a checkpoint, by name. Each has `state_dict`."""
        self._needs_closure = not self.is_own and needs_closure(optimizer)
        if self._needs_closure and self.scaler:
            raise UserError(FP16_CLOSURE)
        if self._needs_closure and parallel.sharded:
            raise UserError(f"{type(optimizer).__name__} does not work with strategy {settings.strategy}. Use ddp.")
        self._sending = self._updating = False
        self.pace = Pace(parallel)
        parallel.train_with(optimizers.values(), own_step=self.is_own)

    @property
    def can_retry(self) -> bool:
        """Whether this rank can take the step that has just failed again, while the others wait."""
        return not (self._sending or self._updating or self.parallel.ranks_meet)

    def take(self, run: Run, share: RankBatch) -> Taken:
        self._updating = False
        if self._needs_closure:
            return self._take_with_closure(share)
        taken = Taken(*self.backward(share))
        self._updating = True
        self.update()
        return taken

    def backward_from(self, loss: torch.Tensor | Loss, **options: Any) -> None:
        raise UserError("run.backward works only inside Task.train_step(run, batch).")

    def backward(self, share: RankBatch) -> tuple[torch.Tensor, Count]:
        """Leave the gradients of the global batch's mean loss. Returns that loss, and the count that it covers."""
        self.pace.loaded(share)
        self.parallel.follow_training()
        shortcuts.zero_grad(self.optimizer)
        if self._world.size > 1 or len(share.micro_batches) > 1:
            return self._accumulate(share.micro_batches)
        loss = self._forward(share.micro_batches[0])
        self._backward(loss.value)
        # A copy, since CUDA graphs write each step's output over the last, and the meter reads it later.
        return loss.value.detach().clone(), share.samples if loss.count is None else loss.count

    def update(self) -> None:
        if self._clip_norm:
            self._clip_model()
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            shortcuts.step(self.optimizer)

    def readings(self) -> dict[str, torch.Tensor]:
        """The last step's gradient norm and loss scale, still on the device. Every rank must call this alike."""
        found = {name: one.full_tensor() if hasattr(one, "full_tensor") else one for name, one in self._norms.items()}
        if self.scaler:
            found["loss_scale"] = self._scale()
        return found

    def _scale(self) -> torch.Tensor:
        assert self.scaler
        return self.scaler.scale(torch.ones((), device=self._world.device))

    def _clip_model(self) -> None:
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        # Nothing zeroes the gradients of the others, which would grow until they made up the whole norm.
        held = set(parameters_of(self.optimizer))
        clipped = [parameter for parameter in self.parallel.model.parameters() if parameter in held]
        self._norms["grad_norm"] = torch.nn.utils.clip_grad_norm_(clipped, self._clip_norm)

    def _take_with_closure(self, share: RankBatch) -> Taken:
        """The loss is the whole batch's, so a line search goes alike on all ranks. The first one is reported."""
        found: list[Taken] = []

        def closure() -> torch.Tensor:
            with torch.enable_grad():
                found.append(Taken(*self.backward(share)))
            self._updating = True
            if self._clip_norm:
                self._clip_model()
            return found[-1].loss

        self.optimizer.step(closure=closure)  # type: ignore[arg-type]
        return found[0]

    def _accumulate(self, micro_batches: list[MicroBatch]) -> tuple[torch.Tensor, torch.Tensor]:
        self.parallel.count_losses()
        replicas, last = self.parallel.replicas, micro_batches[-1]
        # FSDP sends each micro-batch's gradients, or it would hold them whole.
        overlapping = self._world.size > 1
        if replicas:
            overlapping = replicas.begin_step(last, may_retry=not self.parallel.ranks_meet and last.size > 1)
        sums: Any = 0
        summing = None
        self._sending = False
        for micro_batch in micro_batches:
            sends = overlapping and micro_batch is last
            with replicas.ddp.no_sync() if replicas and not sends else contextlib.nullcontext():
                total, count = weigh(self._forward(micro_batch), micro_batch)
                sums = sums + torch.stack([total.detach(), count])
                self.usual_count = self.usual_count or self._estimate_count(count, micro_batches)
                if sends:
                    summing = self._send_sums(sums)  # They travel during the backward pass.
                self._backward(total / self.usual_count)
            if replicas:
                replicas.after_pass(total)
            if self._graphed and micro_batch is micro_batches[0] and len(micro_batches) > 1:
                keep_gradients(self.parallel.model)
        if replicas:
            if not overlapping:
                summing = self._send_sums(sums)
                replicas.send()
            replicas.end_step(last)
        if summing:
            summing.wait()
        assert self.usual_count
        divisor = torch.where(sums[1] > 0, sums[1], 1)
        # The ranks' gradients have been averaged, not summed.
        shortcuts.multiply(self.parallel.gradients(), self.usual_count * self._world.size / divisor)
        return sums[0] / divisor, sums[1]

    def _send_sums(self, sums: torch.Tensor) -> dist.Work:
        self._sending = True
        work: dist.Work = dist.all_reduce(sums, async_op=True)
        return work

    def _estimate_count(self, first: torch.Tensor, micro_batches: list[MicroBatch]) -> float:
        """Estimate a batch's count once, from each rank's first micro-batch. The loss scale absorbs the error."""
        samples = sum(micro_batch.size for micro_batch in micro_batches)
        own = max(samples, float(first) * samples / max(1, micro_batches[0].size))
        return float(sum(self._world.everyones(own)))

    def _forward(self, micro_batch: MicroBatch) -> Loss:
        with self.pace.forward(), autocast(self.precision, self._world.device):
            return self.parallel.loss(micro_batch, training=True)

    def _backward(self, value: torch.Tensor) -> None:
        (self.scaler.scale(value) if self.scaler else value).backward()


def called_parts(model: nn.Module) -> list[nn.Module]:
    """A model for a task's own step may only hold the networks that are called, as a ModuleDict does."""
    if type(model).forward is not nn.Module.forward:
        return [model]
    return [part for child in model.children() for part in called_parts(child)]


def compile_model(model: nn.Module, mode: str) -> None:
    model.compile(mode=mode)

    def call(*args: Any, **kwargs: Any) -> Any:
        return model._call_impl(*args, **kwargs)

    # If every frame is torch's own, as in an nn.Sequential, torch 2.11 compiles nothing and does not say so. So a frame
    # of ours goes in front, provided that `compile` still works through these two private names.
    replaceable = "_compiled_call_impl" in vars(model) and hasattr(model, "_call_impl")
    if replaceable and type(model).forward.__module__.startswith("torch.nn."):
        model._compiled_call_impl = torch.compile(call, mode=mode)


def uses_cuda_graphs(settings: Settings) -> bool:
    return settings.compile and settings.compile_mode in ("reduce-overhead", "max-autotune")


def keep_gradients(model: nn.Module) -> None:
    """A CUDA graph's next replay writes over its outputs, and the first micro-batch's gradients are among them."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
