"""What the worker of `wellcar check --instance` does: estimate the job, and put that into words."""

import gc
import json
from collections.abc import Iterator
from pathlib import Path

from wellcar.base import console
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.engine.loop import Length
from wellcar.estimate.advice import Changes, better_machines, better_settings
from wellcar.estimate.estimator import Estimate, Estimator, FirstBatch
from wellcar.estimate.machines import Machine
from wellcar.estimate.needs import WRITE_RATE
from wellcar.estimate.steps import MARGIN
from wellcar.job.job import Job
from wellcar.report.numbers import duration, size
from wellcar.settings.values import short_name
from wellcar.supervisor.outcome import Outcome
from wellcar.supervisor.stop import Deadline
from wellcar.tasks.huggingface import TokenizingTask, load
from wellcar.worker.assembly import load_task_class

Row = tuple[str, str]


def has_setting(heartbeat: Heartbeat, job: Job, name: str, findings: Path) -> Outcome:
    findings.write_text(json.dumps(name in load_task_class(job).Settings.model_fields))
    return Outcome()


def estimate(
    heartbeat: Heartbeat, job: Job, machine: Machine, hosts: int, stop_timeout: float, findings: Path
) -> Outcome:
    """Writes the rows of the table, and then what the machine lacks."""
    heartbeat.beat(Phase.PREPARING_DATA)
    estimator = Estimator(job, hosts)
    gc.freeze()  # The steps make so many objects that the collector would walk all the libraries' again and again.
    heartbeat.beat(Phase.BUILDING_THE_MODEL)
    found = estimator.on(machine)
    rows = [*_job(estimator, found), *_memory(found), *_saving(found, stop_timeout), *_notes(found)]
    if found.lacks:
        console.say(f"It does not fit on {machine.name}. Trying other settings and machines.")
        console.mute()  # The task would say again what it has said.
        rows += _advice(estimator, found)
    findings.write_text(json.dumps([rows, found.lacks]))
    return Outcome()


def _job(estimator: Estimator, found: Estimate) -> Iterator[Row]:
    place, footprint, settings = found.place, found.footprint, found.task.settings
    machine, weights = place.machine, footprint.weights
    gpus = f"{machine.gpus} x {machine.card.name}" if machine.card else "no GPU"
    hosts = f"{place.hosts} hosts of " if place.hosts > 1 else ""
    ranks = f", {settings.strategy} in {place.ranks} processes" if place.ranks > 1 else ""
    yield "Machine", f"{hosts}{machine.name} ({gpus}), {footprint.precision}{ranks}"
    sets = {name: estimator.datasets[name] for name in ("train", "validation") if name in estimator.datasets}
    counts = {name: None if isinstance(data, FirstBatch) else len(data) for name, data in sets.items()}
    yield "Samples", ", ".join(f"{count:,} {name}" if count else f"a {name} stream" for name, count in counts.items())
    trained = f" ({weights.trained_parameters:,} trained)" if weights.frozen else ""
    yield "Model", f"{weights.name}, {weights.parameters:,} parameters{trained}, {size(weights.whole)} of weights"
    steps = -(-counts["train"] // settings.batch_size) if counts["train"] else None
    batches = f"{steps:,}" if steps else "an unknown number"
    yield "Batches", f"{batches} of size {settings.batch_size:,} in an epoch, {_micro_batches(found)}"
    steps_alone = settings.max_steps and "epochs" not in settings.model_fields_set
    flops = footprint.epoch_flops / (steps or 1)
    if total := Length(None if steps_alone else settings.epochs, settings.max_steps, steps).total_steps:
        yield "FLOPs", f"{flops * total:.2e} in {total:,} steps, unless it stops early"
    else:
        yield "FLOPs", f"{flops:.2e} in each step"


def _memory(found: Estimate) -> Iterator[Row]:
    place, needs, machine = found.place, found.needs, found.place.machine
    if machine.card:
        peak, others = found.footprint.peak, "CUDA and NCCL" if place.ranks > 1 else "CUDA"
        parts = f"{size(peak)} of tensors at the peak, a margin of {MARGIN:.0%}, and {size(place.reserve)} for {others}"
        yield "GPU memory", f"{_gpu_memory(found)}: {parts}"
    yield "Host memory", f"{size(needs.memory)} of {size(machine.memory)}, while {needs.memory_for}"
    volume = ", on a volume whose size you choose" if machine.platform else ""
    yield "Disk", size(needs.disk) + (f" of {size(machine.disk)}" if machine.disk else volume)


def _saving(found: Estimate, stop_timeout: float) -> Iterator[Row]:
    needs, allowed = found.needs, Deadline(stop_timeout).allows("saving")
    yield "Checkpoint", f"{size(needs.checkpoint)}, and the model folder {size(needs.model)}"
    seconds = f"{duration(needs.stop_seconds)} for the checkpoint and {duration(needs.export_seconds)} for the model"
    if needs.stop_seconds > allowed:
        loss = f". A stop would lose the work since the last checkpoint, up to {_interval(found)}"
    else:
        loss = ". A stop would save no model" if needs.stop_seconds + needs.export_seconds > allowed else ""
    if loss:
        settings = found.task.settings
        is_lora = settings.task == "lm" and settings.lora_rank and not settings.adapter_only
        loss += f". Raise stop_timeout if the platform allows{', or give adapter_only' if is_lora else ''}"
    yield "A stop", f"{seconds}, at {size(WRITE_RATE)}/s, of the {duration(allowed)} that it has for saving{loss}"


def _notes(found: Estimate) -> Iterator[Row]:
    card = found.place.machine.card
    if card and card.capability < 7.5:
        yield "Note", "this GPU needs an image that is built for CUDA 12.6"
    if found.task.settings.compile:
        yield "Note", "the figures are those without compile"
    task = found.task
    if isinstance(task, TokenizingTask) and getattr(load(task, "AutoConfig"), "quantization_config", None):
        yield "Note", "the model's files are quantized, and the figures are those of weights that are not"
    if getattr(task.settings, "quantize", "none") == "4bit":
        yield "Note", "the figures for 4 bits have not been compared with any job's"
    if found.footprint.read_values:
        yield "Note", "the task reads numbers that the model computes, and got 1.0 for each"


def _advice(estimator: Estimator, failed: Estimate) -> Iterator[Row]:
    if better := better_settings(estimator, failed):
        yield "Fits with", f"{_flags(better[0])} ({_outline(better[1])})"
    for changes, found in better_machines(estimator, failed):
        yield "Fits on", f"{found.place.machine.name}{' with ' * bool(changes)}{_flags(changes)} ({_outline(found)})"


def _outline(found: Estimate) -> str:
    machine = found.place.machine
    memory = f"host {size(found.needs.memory)} of {size(machine.memory)}, {_micro_batches(found)}"
    return f"{machine.gpus} x {machine.card.name}, {_gpu_memory(found)}, {memory}" if machine.card else memory


def _gpu_memory(found: Estimate) -> str:
    assert found.place.machine.card
    needed = int(found.footprint.peak * (1 + MARGIN)) + found.place.reserve
    return f"{size(needed)} of {size(found.place.machine.card.memory)}"


def _micro_batches(found: Estimate) -> str:
    return f"in micro-batches of {found.footprint.micro_batch:,}"


def _interval(found: Estimate) -> str:
    every: str = found.task.settings.checkpoint_every
    return f"{every} steps" if every.isdecimal() else every


def _flags(changes: Changes) -> str:
    return " ".join(f"--{short_name(name)}" + f" {value}" * (value is not True) for name, value in changes.items())
