"""Take a job's steps on fake tensors, as rank 0 of a machine would, and see what they hold."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from wellcar.base.errors import UserError
from wellcar.engine.batches.arrays import Arrays
from wellcar.engine.batches.dataset import DatasetBatches, MicroBatch, RankBatch, Tokenized
from wellcar.engine.device import autocast, choose_precision
from wellcar.engine.distributed import probe, sharding
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.distributed.world import World
from wellcar.engine.nests import count_bytes, tensors_in
from wellcar.engine.optimizers import needs_closure, task_optimizers
from wellcar.engine.own_step import choose_stepper
from wellcar.engine.randomness import CPU
from wellcar.engine.step import Stepper
from wellcar.engine.step_choice import takes_own_step
from wellcar.engine.task import Task
from wellcar.estimate import cuda
from wellcar.estimate.fakes import Fakes, fake_ranks
from wellcar.estimate.machines import GIB, Machine
from wellcar.estimate.models import fake_model, use_flash
from wellcar.tasks.catalogue import BUILT_IN
from wellcar.tasks.huggingface import TokenizingTask
from wellcar.worker.assembly import WRONG_TYPE

MARGIN = 0.1
"""On top of the tensors, for fragmentation and for kernels' workspaces."""


@dataclass(frozen=True)
class Placement:
    """A job on some hosts of one kind, with `processes` ranks on each."""

    machine: Machine
    hosts: int
    processes: int

    @property
    def ranks(self) -> int:
        return self.hosts * self.processes

    @property
    def reserve(self) -> int:
        """What CUDA itself takes of each GPU, and NCCL if there are several."""
        return GIB if self.ranks == 1 else 2 * GIB

    @property
    def room(self) -> float:
        """The most that a rank's tensors may take of its GPU."""
        card = self.machine.card
        return (card.memory - self.reserve) / (1 + MARGIN) if card else math.inf

    def shards(self, strategy: str) -> int:
        return {"ddp": 1, "hsdp": self.processes, "fsdp": self.ranks}[strategy]


@dataclass(frozen=True, kw_only=True)
class Weights:
    """The whole model's bytes, and its count of parameters."""

    name: str
    parameters: int
    trained_parameters: int
    trained: int
    frozen: int
    buffers: int
    largest: int
    trained_sizes: tuple[int, ...]
    exported_size: int
    """The bytes of each parameter in the files that transformers reads, if there are any."""

    @property
    def whole(self) -> int:
        return self.trained + self.frozen + self.buffers


@dataclass(frozen=True, kw_only=True)
class Footprint:
    weights: Weights
    optimizer: int
    """The bytes of the optimizers' whole state, and of the averaged weights."""
    peak: int
    """Of one rank's tensors."""
    precision: str
    share: int
    """The samples that a rank has of a batch."""
    micro_batch: int
    epoch_flops: float
    read_values: bool
    """Whether the task's code read a number that depends on the weights, and was given one that is made up."""


@dataclass(frozen=True)
class _Rank0(World):
    """Among ranks that all say what it says."""

    def any(self, *flags: bool) -> tuple[bool, ...]:
        return flags

    def sum(self, numbers: list[int]) -> list[int]:
        return [number * self.size for number in numbers]

    def broadcast(self, value: Any) -> Any:
        return value

    def broadcast_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size


class _Largest(DatasetBatches):
    """One rank's share of a batch, made of a set's largest samples."""

    def __init__(self, name: str, dataset: Any, task: Task, ranks: int, fakes: Fakes) -> None:
        samples = len(dataset) if isinstance(dataset, Sized) else 0  # The base class says what is wrong with none.
        self.share = -(-min(task.settings.batch_size, samples or 1) // ranks)
        settings = task.settings.model_copy(update={"batch_size": self.share})
        super().__init__(name, dataset, task.collate, settings, World(CPU))
        self._fakes, self._indices = fakes, super().largest_samples()
        if isinstance(dataset, Tokenized) and self.share > 1:
            # Among texts of one length there is no padding, and so no mask. Most batches have one.
            tokens = dataset.count_tokens()
            shorter = np.flatnonzero(tokens < tokens.max())
            self._indices[1] = int(shorter[tokens[shorter].argmax()]) if len(shorter) else self._indices[1]

    def largest_samples(self) -> list[int]:
        return self._indices

    def micro_batch_of(self, indices: list[int]) -> MicroBatch:
        with self._fakes.paused():
            micro_batch = super().micro_batch_of(indices)
        for tensor in tensors_in(micro_batch.batch):
            self._fakes.hold(tensor)
        return micro_batch

    def split(self, size: int) -> tuple[list[int], int]:
        """The samples of the first micro-batch of at most `size`, and how many micro-batches there are."""
        count = -(-self.share // size)
        return self._indices[: -(-self.share // count)], count


class NeedsFp32(Exception):
    """The model fails if it is gathered in half precision, so the job would gather it in fp32."""


def take_steps(task: Task, datasets: Mapping[str, Any], place: Placement) -> Footprint:
    """The peak passes `place.room` if the job does not fit."""
    card, fakes = place.machine.card, Fakes()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The size of oneDNN's workspace for an LSTM cannot be told without running it.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        # Nor can that of the nested tensors which a TransformerEncoder scores with.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if card:
            stack.enter_context(cuda.as_on(card, fakes, card.memory - place.reserve))
        precision = choose_precision(task.settings.precision, cuda.CUDA if card else CPU)
        task.settings = task.settings.model_copy(update={"precision": precision})
        model = fake_model(task)
        weights = _weigh(task, model)
        sets = {name: _Largest(name, data, task, place.ranks, fakes) for name, data in datasets.items()}
        if place.ranks > 1:
            stack.enter_context(fake_ranks(place.ranks))
        stack.enter_context(fakes.running())
        if card:
            use_flash(task, model, card)
        resident = fakes.reserve(sum(_resident_bytes(data, place) for data in datasets.values()))
        parallel = _place(task, model, sets, place, fakes)
        optimizers = _optimizers(task, model, on_gpu=bool(card))
        stepper, train = choose_stepper(parallel, optimizers, task.settings), sets["train"]
        run, shards = _first_run(stepper), place.shards(task.settings.strategy)
        average_bytes, swapped_bytes = _average_bytes(task, model)
        average = fakes.reserve(average_bytes // shards)
        if parallel.replicas:
            parallel.replicas.ddp.register_comm_hook(None, _unsent)

        def step(size: int, alone: bool = False) -> None:
            """The second micro-batch meets the first one's gradients, and later ones add only their inputs."""
            indices, count = (train.largest_samples()[:size], 1) if alone else train.split(size)
            micro_batch = train.micro_batch_of(indices)
            others = fakes.reserve(count_bytes(micro_batch.batch) * (count - 1))
            fakes.flops = 0
            # Not the same object twice, since the stepper tells the last one by its identity.
            taken = [MicroBatch(*micro_batch) for _ in range(min(count, 2))]
            stepper.take(run, RankBatch(taken, len(indices) * len(taken)))
            fakes.flops //= len(taken)
            del others

        def score(batches: _Largest, size: int) -> None:
            swapped = fakes.reserve(swapped_bytes // shards)
            with parallel.scoring(), autocast(precision, CPU):
                parallel.loss(batches.micro_batch_of(batches.split(size)[0]), training=False)
            del swapped

        # The optimizer makes its state in the first step. Batch norm needs two samples.
        first = min(2, train.micro_batch_size)
        step(first, alone=True)
        halves = bool(card) and not parallel.ranks_meet
        peak = _until_it_fits(step, train, place.room if halves and not stepper.is_own else math.inf, fakes)
        indices = train.split(train.micro_batch_size)[0]
        epoch_flops = fakes.flops * _times_in_an_epoch(datasets["train"], indices)
        for batches in (batches for name, batches in sets.items() if name != "train"):
            scoring = _until_it_fits(partial(score, batches), batches, place.room if halves else math.inf, fakes)
            peak = max(peak, scoring)
        del resident, average
        state = tensors_in([list(optimizer.state.values()) for optimizer in optimizers.values()])
        return Footprint(
            weights=weights,
            optimizer=count_bytes(state) + average_bytes,
            peak=peak,
            precision=precision,
            share=train.share,
            micro_batch=train.micro_batch_size,
            epoch_flops=epoch_flops,
            read_values=fakes.made_up,
        )


def _optimizers(task: Task, model: nn.Module, on_gpu: bool) -> dict[str, torch.optim.Optimizer]:
    optimizers = task_optimizers(task, model)
    for optimizer in optimizers.values():
        if needs_closure(optimizer):
            raise UserError(
                f"This job cannot be estimated: {type(optimizer).__name__} decides by the loss how many passes it "
                "takes and what it keeps. Run `wellcar check` on the machine itself."
            )
        if on_gpu:
            cuda.with_cuda_kernels(optimizer)
    return optimizers


def _first_run(stepper: Stepper) -> Any:
    """What a task's own step sees of the run. It stays at step 0, where work that is done every few steps is due."""
    parts = {"model": stepper.parallel.model, "optimizer": stepper.optimizer, "optimizers": stepper.optimizers}
    return SimpleNamespace(**parts, backward=stepper.backward_from, stop=lambda: None, step=0, epoch=0, rank=0)


def _average_bytes(task: Task, model: nn.Module) -> tuple[int, int]:
    """Those of `ema_decay`'s average, and of the weights that are put aside while it is evaluated."""
    trained = [one for one in model.parameters() if one.requires_grad and task.settings.wellcar_ema_decay]
    narrow = [one for one in trained if one.element_size() < 4]
    return sum(one.numel() * max(4, one.element_size()) for one in trained), sum(one.nbytes for one in narrow)


def _place(task: Task, model: nn.Module, sets: Mapping[str, _Largest], place: Placement, fakes: Fakes) -> Parallel:
    """As `assemble` does."""
    world, settings, train = _Rank0(CPU, 0, place.ranks, 0, place.processes), task.settings, sets["train"]
    tables = sharding.untied_tables(model) if settings.task in BUILT_IN and settings.strategy != "ddp" else None
    parallel = Parallel(task, model, world, tables=tables)
    for tensor in (*model.parameters(), *model.buffers()):
        fakes.hold(tensor)
    if place.ranks == 1 or takes_own_step(task):
        return parallel
    before = fakes.collectives
    size, error = probe.smallest_size(parallel, train)
    if parallel.sharded and sharding.gathered_type(settings, world) and WRONG_TYPE.search(str(error)):
        raise NeedsFp32
    parallel.ranks_meet = parallel.sharded or fakes.collectives > before or bool(error)
    if parallel.ranks_meet and place.machine.card and not error and not settings.micro_batch_size:
        probe.shrink_to(probe.largest_fitting(parallel, train, size), train)
    if parallel.ranks_meet:
        for batches in sets.values():
            batches.micro_batch_size = min(batches.micro_batch_size, train.micro_batch_size)
    model.zero_grad()
    return parallel


def _until_it_fits(run: Callable[[int], None], batches: _Largest, room: float, fakes: Fakes) -> int:
    """Halve the micro-batch as the job does, and return the peak. The smallest runs to its end, whatever it takes."""
    needed = 0
    while True:
        size = batches.micro_batch_size
        fakes.peak, fakes.limit = fakes.used, room if size > 1 else math.inf
        try:
            run(size)
            return fakes.peak
        except torch.OutOfMemoryError:
            needed = size
            batches.shrink()
        except ValueError:
            if size > 1 or not needed:
                raise
            # Batch norm refuses one sample, so the last size is the least that the job can use.
            batches.micro_batch_size, room = needed, math.inf
        finally:
            fakes.limit = math.inf


def _unsent(state, bucket):  # type: ignore[no-untyped-def]  # DDP checks any annotations.
    """The fake group gives DDP no result."""
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _weigh(task: Task, model: nn.Module) -> Weights:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    return Weights(
        name=type(model).__name__,
        parameters=sum(getattr(parameter, "unpacked", parameter.numel()) for parameter in model.parameters()),
        trained_parameters=sum(parameter.numel() for parameter in trained),
        trained=count_bytes(trained),
        frozen=count_bytes(frozen),
        buffers=count_bytes(list(model.buffers())),
        largest=max((parameter.nbytes for parameter in model.parameters()), default=0),
        trained_sizes=tuple(parameter.nbytes for parameter in trained),
        exported_size=task.export_type().itemsize if isinstance(task, TokenizingTask) else 0,
    )


def _resident_bytes(dataset: Any, place: Placement) -> int:
    """By the rule of `Arrays.resident`, with the machine's memory in place of this one's."""
    if not isinstance(dataset, Arrays):
        return 0
    size = sum(column.nbytes // max(1, len(column)) for column in dataset.columns.values()) * len(dataset)
    card, room = place.machine.card, place.machine.memory // place.processes
    return size if size <= min(room, card.memory - place.reserve if card else room) // 8 else 0


def _times_in_an_epoch(dataset: Any, indices: list[int]) -> float:
    """How many times the work of those samples an epoch is."""
    if isinstance(dataset, Tokenized):
        tokens = dataset.count_tokens()
        return float(tokens.sum() / tokens[indices].sum())
    return len(dataset) / len(indices)
