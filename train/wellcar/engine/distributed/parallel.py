"""A model across ranks: copied (DDP) or sharded (FSDP2)."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from wellcar.base.errors import UserError
from wellcar.engine.batches.dataset import MicroBatch
from wellcar.engine.counting import Counter
from wellcar.engine.device import choose_precision, evaluating
from wellcar.engine.distributed import sharding
from wellcar.engine.distributed.averaging import from_first_rank
from wellcar.engine.distributed.batch_norm import SharedBatchNorm, is_batch_norm
from wellcar.engine.distributed.replicas import Replicas
from wellcar.engine.distributed.world import World
from wellcar.engine.optimizers import parameters_of
from wellcar.engine.task import Loss, Task


def task_loss(task: Task, model: nn.Module, batch: Any) -> Loss:
    result = task.loss(model, batch)
    loss = result if isinstance(result, Loss) else Loss(result)
    if not isinstance(loss.value, torch.Tensor) or loss.value.numel() != 1:
        got = f"shape {list(loss.value.shape)}" if isinstance(loss.value, torch.Tensor) else type(loss.value).__name__
        raise UserError(f"The loss must be a tensor of one number, the batch's mean, or a wellcar.Loss. Got {got}.")
    return loss._replace(value=loss.value.reshape(())) if loss.value.ndim else loss


class _Objective(nn.Module):
    """What DDP and FSDP wrap. The task thus sees its own model, and weights keep their own names."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model
        self.counter: Counter | None = None

    def loss(self, batch: Any, size: int) -> Loss:
        if not self.counter:
            return task_loss(self.task, self.model, batch)
        return self.counter.loss(lambda: task_loss(self.task, self.model, batch), size)

    def forward(self, batch: Any, size: int, training: bool) -> tuple[Any, ...]:
        loss = self.loss(batch, size)
        # DDP would wait for the gradient of anything else that is returned.
        return (loss.value, loss.count) if training else tuple(loss)


class Parallel:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        world: World,
        *,
        share_norms: bool = False,
        tables: tuple[nn.Module, nn.Module] | None = None,
    ) -> None:
        """With `share_norms`, batch norm sees all ranks' samples. `tables` are layers to shard by themselves."""
        self.task, self.model, self.world = task, model, world
        self.precision = choose_precision(task.settings.precision, world.device)
        self.sharded = sharding.is_sharded(task.settings, world)
        self.blocks = list(sharding.blocks(model)) if self.sharded else []
        self.replicas: Replicas | None = None
        self._objective, self._share_norms = _Objective(task, model), share_norms
        self.ranks_meet = world.size > 1
        """Whether they may meet inside the model. They then take equally many micro-batches, and retry none."""
        self.parameters: list[nn.Parameter] = []
        """`every_parameter` as `follow_training` last found it."""
        self._optimizers: list[torch.optim.Optimizer] = []
        self._own_step = False
        self._followed: tuple[list[bool], list[int]] | None = None
        self._first_trained: set[nn.Parameter] = set()
        self._replicated: set[nn.Parameter] = set()
        if world.size > 1 or task.settings.micro_batch_size:
            self.count_losses()
        if task.settings.channels_last:
            if self.sharded:
                raise UserError(
                    f"channels_last does not work with strategy {task.settings.strategy}, "
                    "which shards only contiguous weights."
                )
            # Module.to would refuse a model that also has weights of five dimensions.
            for parameter in model.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        if self.sharded:
            sharding.shard(self._objective, task.settings, world, tables)
        else:
            model.to(world.device)

    @property
    def outside(self) -> list[nn.Parameter]:
        """What the optimizers train beside the model, such as a loss's own parameters."""
        inside = set(self.model.parameters())
        return [parameter for parameter in self._held() if parameter not in inside and parameter.requires_grad]

    def every_parameter(self) -> list[nn.Parameter]:
        """The model's, and then the optimizers' others, whether or not they are frozen."""
        return list(dict.fromkeys([*self.model.parameters(), *self._held()]))

    def train_with(self, optimizers: Iterable[torch.optim.Optimizer], own_step: bool = False) -> None:
        """From here on, whatever the optimizers train is kept equal on all ranks, in the model or not."""
        self._optimizers, self._own_step = list(optimizers), own_step
        if own_step and self.world.size > 1:
            if any(map(nn.parameter.is_lazy, self.model.parameters())):
                raise UserError(
                    "On several processes, train_step needs a model without lazy layers. "
                    "Give the layers their sizes, or call the model once in model()."
                )
            from_first_rank(self.model.buffers())
        self.follow_training()

    def follow_training(self) -> None:
        """Before each step, since a callback may have unfrozen a parameter or given one to an optimizer."""
        if self.world.size == 1 and not self._own_step:
            return
        if self._followed == self._what_is_trained():
            return
        earlier, self.parameters = set(self.parameters), self.every_parameter()
        self._followed = self._what_is_trained()
        if self.sharded:
            self._check_sharded()
        elif self.world.size > 1:
            new = [parameter for parameter in self.parameters if parameter not in earlier]
            for parameter in new:
                parameter.data = parameter.data.to(self.world.device)
            # Each rank has made a new layer from its own random numbers. The first DDP sends what it is given.
            if self._own_step or self.replicas:
                from_first_rank(new)
            if not self._own_step:
                self._replicate()

    def _what_is_trained(self) -> tuple[list[bool], list[int]]:
        held = [id(one) for optimizer in self._optimizers for one in parameters_of(optimizer)]
        return [parameter.requires_grad for parameter in self.parameters], held

    def _held(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(one for optimizer in self._optimizers for one in parameters_of(optimizer)))

    def _check_sharded(self) -> None:
        if self.outside or any(one.requires_grad and not hasattr(one, "device_mesh") for one in self.parameters):
            raise UserError(
                "The optimizer has parameters that are not in the model as model() made it, and strategy "
                f"{self.task.settings.strategy} would train them apart on each rank. Put them in the model, or use ddp."
            )

    def _replicate(self) -> None:
        """DDP sends the gradients of what it was built with. That keeps what was trained at the start, so that freezing
        needs no new one, and a resumed job has the same buckets."""
        is_first = self.replicas is None
        trained = {one for one in self.parameters if one.requires_grad or one in self._first_trained}
        if is_first:
            self._first_trained = trained
        elif trained == self._replicated:
            return
        else:
            for parameter in self.parameters:
                parameter.grad = None  # They are views of the old buckets.
            self.replicas = None
            gc.collect()  # DDP takes its hooks off the parameters when it is deleted.
        inside = set(self.model.parameters())
        outside = [parameter for parameter in self.parameters if parameter in trained and parameter not in inside]
        self.replicas = Replicas(self._objective, outside, self.world.device, trained, is_first)
        self._replicated = trained

    def count_losses(self) -> None:
        """From here on batches are split, so a loss that is no mean over samples needs its count."""
        # The built-in tasks and the library give their own.
        if not (self._objective.counter or self.task.loss.__module__.startswith("wellcar.")):
            self._objective.counter = Counter()

    def loss(self, micro_batch: MicroBatch, training: bool) -> Loss:
        if not (self.sharded or (training and self.world.size > 1)):
            return self._objective.loss(*micro_batch)
        wrapped = self.replicas.ddp if self.replicas else self._objective
        with SharedBatchNorm(micro_batch.size) if self._share_norms and training else contextlib.nullcontext():
            return Loss(*wrapped(*micro_batch, training))

    def gradients(self) -> list[torch.Tensor]:
        """This rank's own part of each gradient."""
        parameters = self.parameters or self.every_parameter()
        gradients: list[Any] = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return [gradient.to_local() for gradient in gradients] if self.sharded else gradients

    def statistics(self) -> dict[str, torch.Tensor]:
        """Batch norm's, which differ between ranks until the model is scored. Rank 0's are among the weights."""
        return {name: buffer.cpu() for name, buffer in self._norm_buffers().items()}

    def load_statistics(self, saved: Mapping[str, torch.Tensor]) -> None:
        for name, buffer in self._norm_buffers().items():
            buffer.copy_(saved.get(name, buffer))

    def load_outside(self, saved: list[torch.Tensor]) -> None:
        for parameter, value in zip(self.outside, saved, strict=False):
            parameter.data.copy_(value)

    def _norm_buffers(self) -> dict[str, torch.Tensor]:
        if self.world.is_main:
            return {}
        norms = {name: module for name, module in self.model.named_modules() if is_batch_norm(module)}
        return {key: buffer for name, norm in norms.items() for key, buffer in norm.named_buffers(name, recurse=False)}

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Evaluation mode, with rank 0's batch-norm statistics, which are the ones that are saved."""
        if self.world.size > 1:
            for buffer in self.model.buffers():
                buffer.copy_(self.world.broadcast_tensor(buffer))
        with evaluating(self.model):
            yield
