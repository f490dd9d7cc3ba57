"""Estimate one job on any machine, and under other settings. Its data is prepared once."""

import copy
import dataclasses
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from wellcar.base.errors import JobError, UserError
from wellcar.engine import randomness
from wellcar.engine.batches.dataset import is_indexed
from wellcar.engine.batches.sources import batches_for
from wellcar.engine.batches.stream import StreamBatches
from wellcar.engine.distributed.world import World
from wellcar.engine.task import Task
from wellcar.estimate.fakes import NeedsValues
from wellcar.estimate.machines import Machine
from wellcar.estimate.needs import Inputs, Needs, host_needs
from wellcar.estimate.steps import Footprint, NeedsFp32, Placement, take_steps
from wellcar.job.job import Job
from wellcar.tasks import huggingface
from wellcar.tasks.huggingface import TokenizingTask
from wellcar.worker.assembly import load_task, prepare_state
from wellcar.worker.defaults import apply_defaults, settle_defaults


@dataclass(frozen=True)
class Estimate:
    task: Task
    """With the settings that it would train with."""
    place: Placement
    footprint: Footprint
    needs: Needs

    @property
    def lacks(self) -> list[str]:
        """What the machine has too little of. The job fits if there is nothing."""
        machine = self.place.machine
        short = {
            "GPU memory": self.footprint.peak > self.place.room,
            "host memory": self.needs.memory > machine.memory,
            "disk": machine.disk is not None and self.needs.disk > machine.disk,
        }
        return [name for name in short if short[name]]


class FirstBatch(list[Any]):
    """The samples that stand in for a stream."""


class Estimator:
    def __init__(self, job: Job, hosts: int = 1) -> None:
        self.hosts = hosts
        self._task = load_task(job)
        self._task.state = prepare_state(self._task)
        self._sets: dict[Any, Mapping[str, Any]] = {}
        self._taken: dict[tuple[Placement, str], Footprint] = {}
        before = _private_memory()
        task = copy.copy(self._task)
        apply_defaults(task)
        self.datasets = self._datasets(task)
        # It keeps what it has cached, such as its tokenizer.
        task.settings, self._task = self._task.settings, task
        places = [job.scratch, *(channel.path for channel in job.channels.values() if not channel.streamed)]
        cache = max((channel.listing.cache_bytes for channel in job.channels.values() if channel.listing), default=0)
        self._inputs = Inputs(
            on_disk=_bytes_in(places) + cache,
            in_memory=max(0, _private_memory() - before),
            fetched_per_parameter=_fetched_per_parameter(task),
        )

    @property
    def settings(self) -> Any:
        """As they were given."""
        return self._task.settings

    def place(self, machine: Machine, changes: Mapping[str, Any]) -> Placement:
        """With as many ranks as `train` would start there."""
        settings = self.settings.model_copy(update=changes)
        if settings.device == "cpu":
            machine = dataclasses.replace(machine, gpus=0, card=None)
        elif settings.device != "auto" and not machine.gpus:
            raise UserError(f"device is {settings.device}, but {machine.name} has no GPU.")
        usable = min(machine.gpus, 1) if ":" in settings.device else machine.gpus
        if settings.processes and 0 < usable < settings.processes:
            raise UserError(
                f"processes is {settings.processes}, but each needs a GPU, and this job has {usable} on {machine.name}."
            )
        alone = settings.task == "tabular" and settings.strategy == "ddp"
        return Placement(machine, changes.get("hosts", self.hosts), settings.processes or (1 if alone else usable or 1))

    def on(self, machine: Machine, **changes: Any) -> Estimate:
        place, task = self.place(machine, changes), copy.copy(self._task)
        if changes:
            given = {name: getattr(task.settings, name) for name in task.settings.model_fields_set}
            task.settings = type(task.settings).model_validate({**given, **changes})
        if "max_length" in changes:
            vars(task).pop("max_length", None)
            task.scratch = task.scratch / f"max-length-{changes['max_length']}"
            task.scratch.mkdir(exist_ok=True)
        if isinstance(task, TokenizingTask):
            task.on_gpu = bool(place.machine.card)
        settle_defaults(task, place.ranks, None)
        key = place, repr(task.settings.model_dump(exclude={"keep_checkpoints", "adapter_only"}))
        try:
            footprint = self._taken.get(key) or take_steps(task, self._datasets(task), place)
        except NeedsValues as error:
            raise JobError(_cannot(error)) from None
        except NeedsFp32:
            return self.on(machine, **changes, wellcar_gather_fp32=True)
        self._taken[key] = footprint
        return Estimate(task, place, footprint, self._needs(task, footprint, place))

    def moved(self, estimate: Estimate, machine: Machine) -> Estimate:
        """The same steps, unchanged, on a machine with as many GPUs of the same generation."""
        place = dataclasses.replace(estimate.place, machine=machine)
        return Estimate(estimate.task, place, estimate.footprint, self._needs(estimate.task, estimate.footprint, place))

    def _needs(self, task: Task, footprint: Footprint, place: Placement) -> Needs:
        keeps_best = bool("validation" in self.datasets or task.settings.monitor or task.settings.patience)
        return host_needs(task, footprint, place, self._inputs, keeps_best)

    def _datasets(self, task: Task) -> Mapping[str, Any]:
        if task.scratch not in self._sets:
            randomness.seed_all(task.settings.seed)
            given = {name: data for name, data in task.datasets().items() if data is not None}
            if "train" not in given:
                raise UserError("There is no training data. Give --train PATH, or a channel named train.")
            self._sets[task.scratch] = {name: _with_index(name, data, task) for name, data in given.items()}
        return self._sets[task.scratch]


def _with_index(name: str, dataset: Any, task: Task) -> Any:
    if is_indexed(dataset):
        return dataset
    size = task.settings.batch_size
    stream = batches_for(name, dataset, task.collate, task.settings, World(randomness.CPU))
    if not (isinstance(stream, StreamBatches) and (samples := stream.first_samples(size))):
        raise UserError(
            f"This job cannot be estimated: the {name} set is empty, or makes its own batches. "
            "Run `wellcar check` on the machine itself."
        )
    return FirstBatch(samples[index % len(samples)] for index in range(size))


def _cannot(error: NeedsValues) -> str:
    """Name the innermost line that is not torch's or the estimate's own."""
    ours = (str(Path(__file__).parent), str(Path(sysconfig.get_path("purelib"), "torch")) + "/")
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)][-1]
    return (
        f"This job cannot be estimated: {frame.filename}, line {frame.lineno}, {error}. "
        "Run `wellcar check` on the machine itself."
    )


def _private_memory() -> int:
    """Without mapped files, whose pages the system can drop."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _bytes_in(places: Iterable[Path]) -> int:
    files = {file for place in places for file in (place, *place.rglob("*")) if file.is_file()}
    return sum(file.stat().st_size for file in files)


def _fetched_per_parameter(task: Task) -> int:
    if not isinstance(task, huggingface.TokenizingTask) or task.folder or task.settings.model in task.channels:
        return 0
    stored = getattr(huggingface.load(task, "AutoConfig"), "dtype", None)
    return int(getattr(stored, "itemsize", 4))
