"""A model across ranks: copied (DDP) or sharded (FSDP2), and whole again when it is saved or loaded."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from wellcar.engine.nests import map_tensors
from wellcar.engine.optimizers import fit_state
from wellcar.engine.task import Loss, Task
from wellcar.engine.world import World
from wellcar.job.errors import UserError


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

    def forward(self, batch: Any, training: bool) -> tuple[Any, ...]:
        loss = task_loss(self.task, self.model, batch)
        # DDP would wait for the gradient of anything else that is returned.
        return (loss.value, loss.count) if training else tuple(loss)


class Parallel:
    def __init__(self, task: Task, model: nn.Module, world: World) -> None:
        self.task, self.model, self.world = task, model, world
        self.sharded = world.size > 1 and task.settings.strategy == "fsdp"
        self._wrapped: Any = None
        if task.settings.channels_last:
            if self.sharded:
                raise UserError("channels_last does not work with strategy fsdp, which shards only contiguous weights.")
            # Module.to would refuse a model that also has weights of five dimensions.
            for parameter in model.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.to(memory_format=torch.channels_last)
        if self.sharded:
            self._wrapped = _shard(_Objective(task, model), world)
        elif world.size > 1:
            # Without the first option DDP rebuilds its buckets after a process's first step, which changes the order of
            # its sums: a resume on three or more ranks would not be exact.
            self._wrapped = nn.parallel.DistributedDataParallel(
                _Objective(task, model.to(world.device)), find_unused_parameters=True, gradient_as_bucket_view=True
            )
        else:
            model.to(world.device)

    def loss(self, batch: Any, training: bool) -> Loss:
        if self._wrapped is None or not (training or self.sharded):
            return task_loss(self.task, self.model, batch)
        return Loss(*self._wrapped(batch, training))

    def accumulating(self) -> AbstractContextManager[Any]:
        """For every piece of a batch but the last. FSDP reduces each, or it would hold whole gradients."""
        return contextlib.nullcontext() if self._wrapped is None or self.sharded else self._wrapped.no_sync()

    def gradients(self) -> list[torch.Tensor]:
        """This rank's own part of each gradient."""
        gradients: list[Any] = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        return [gradient.to_local() for gradient in gradients] if self.sharded else gradients

    @contextlib.contextmanager
    def scoring(self) -> Iterator[None]:
        """Evaluation mode, with rank 0's batch-norm statistics, which are the ones that are saved."""
        if self.world.size > 1:
            for buffer in self.model.buffers():
                buffer.copy_(self.world.broadcast_tensor(buffer))
        # Parts that the user has frozen in evaluation mode go back to it.
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes:
                module.training = mode

    def load_weights(self, weights: Mapping[str, Any] | None) -> None:
        """`weights` are whole, and on rank 0 alone."""
        current = self.model.state_dict()
        self.model.load_state_dict(
            {name: self._receive(value, current.get(name)) for name, value in self._outline(weights).items()}
        )

    def load_optimizer(self, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any] | None) -> None:
        outline = self._outline(saved)
        parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
        # Some optimizers also keep state under a name.
        state = {index: self._receive(entry, parameters.get(index)) for index, entry in outline["state"].items()}
        # Whether the step is fused depends on this machine, not on the one that saved it.
        groups = [
            {**self._receive(old, None), **{key: new[key] for key in ("fused", "foreach") if key in new}}
            for old, new in zip(outline["param_groups"], optimizer.param_groups, strict=True)
        ]
        optimizer.load_state_dict({"state": state, "param_groups": groups})
        fit_state(optimizer)

    def _outline(self, nest: Any) -> Any:
        """On rank 0 the nest itself; on the others, the same with only the shapes of its tensors."""
        if self.world.size == 1:
            return nest
        shapes = self.world.broadcast(map_tensors(nest, lambda tensor: tensor.to("meta")))
        return nest if self.world.leads else shapes

    def _receive(self, outline: Any, like: Any) -> Any:
        """Send rank 0's tensors one at a time, so that a sharded rank never holds more than one whole."""

        def receive(tensor: torch.Tensor) -> torch.Tensor:
            whole = self.world.broadcast_tensor(tensor)
            if not hasattr(like, "device_mesh") or like.shape != whole.shape:
                return whole
            from torch.distributed.tensor import distribute_tensor

            return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)

        return outline if self.world.size == 1 else map_tensors(outline, receive)


def _shard(objective: _Objective, world: World) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shard: Callable[..., Any] = fully_shard
    mesh = init_device_mesh(world.device.type, (world.size,))
    for block in _blocks(objective.model):
        shard(block, mesh=mesh)
    shard(objective, mesh=mesh, reshard_after_forward=True)
    return objective


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Repeated layers, such as a transformer's: each is gathered only while it runs."""
    children = list(module.children())
    repeated = isinstance(module, nn.ModuleList | nn.Sequential) and len({type(child) for child in children}) == 1
    for child in children:
        if repeated and any(child.children()) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)
