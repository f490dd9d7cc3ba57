"""What a worker does for a sweep: a trial, an ordinary job that waits for a verdict each time it is scored."""

import ast
import contextlib
import dataclasses
import hashlib
import inspect
import json
import shutil
import textwrap
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError
from wellcar.base.heartbeat import Heartbeat, Phase
from wellcar.base.locks import locked
from wellcar.engine import randomness
from wellcar.engine.loop import Loop
from wellcar.engine.task import Task
from wellcar.job.job import Job
from wellcar.settings.sweep import NO_OBJECTIVE, Sweep, check_space
from wellcar.supervisor.outcome import Outcome
from wellcar.tasks.catalogue import BUILT_IN
from wellcar.worker.assembly import load_task, load_task_class, prepare_state
from wellcar.worker.defaults import apply_defaults
from wellcar.worker.train import open_session, run_session

# The built-in tasks encode the same data whatever these are.
ONLY_FOR_TRAINING = {
    *("optimizer", "lr", "weight_decay", "momentum", "schedule", "warmup", "clip_norm", "patience", "precision"),
    *("batch_size", "epochs", "max_steps", "hidden", "dropout", "label_smoothing", "class_weight", "augment"),
    *("lora_rank", "lora_alpha", "lora_dropout", "lora_modules", "gradient_checkpointing"),
    *("eval_every", "wellcar_eval_every", "eval_on_start", "wellcar_eval_on_start"),
    *("ema_decay", "wellcar_ema_decay"),
}


def _report(loop: Loop, file: Path, number: int, metrics: Mapping[str, float]) -> None:
    """The supervisor deletes the file if the trial is to go on, and ends this process if it is not."""
    state, best = loop.state, loop.state.best
    if not best.monitor or best.monitor not in metrics:
        return
    last = loop.trained() or best.exhausted or state.step == loop.length.total_steps
    point = {"epoch": number, "unit": loop.unit, "last": last}
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps({**point, "metric": best.monitor, "mode": best.mode, "value": metrics[best.monitor]}))
    state.checkpointer.wait()
    draft.rename(file)
    while file.exists():
        time.sleep(0.005)


def run_trial(heartbeat: Heartbeat, job: Job, params: Mapping[str, Any], workers: int | None, report: Path) -> Outcome:
    """`workers` is the default for the number of data-loading processes."""

    def load(job: Job) -> Task:
        task, state = prepared_task(job, params, lambda: heartbeat.beat(Phase.PREPARING_DATA))
        task.state = state
        if task.settings.workers is None and workers is not None:
            task.settings = task.settings.model_copy(update={"workers": workers})
        return task

    session = open_session(heartbeat, job, load=load, prepare=lambda task: task.state)
    if not session.state.best.monitor:
        raise UserError(NO_OBJECTIVE)
    session.can_go_on = False
    session.loop.on_judged = partial(_report, session.loop, report)
    return run_session(session, job.folders.model)[0]


def check_sweep(heartbeat: Heartbeat, job: Job, sweep: Sweep) -> Outcome:
    """Only a worker may run the file of a user's task, which declares its settings."""
    check_space(sweep, load_task_class(job).Settings, job.values, job.optional)
    return Outcome()


def prepared_task(job: Job, params: Mapping[str, Any], waiting: Callable[[], None] = lambda: None) -> tuple[Task, Any]:
    """A task whose scratch folder holds the encoded data, and the state that goes with it."""
    task = load_task(job)
    if task.settings.task in BUILT_IN:
        key = {name: value for name, value in params.items() if name not in ONLY_FOR_TRAINING}
    elif (read := settings_read(type(task))) is None:
        key = dict(params)
    else:
        key = {name: repr(getattr(task.settings, name)) for name in {"seed", *read}}  # The preparation is seeded.
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    task.scratch = job.scratch / f"prepared-{digest}"
    note = task.scratch.with_suffix(".json")
    while not note.exists():
        waiting()  # Another trial may be at it for a long time.
        with contextlib.suppress(BlockingIOError), locked(note.with_suffix(".lock"), wait=1):
            if not note.exists():
                note.with_suffix(".new").write_text(
                    json.dumps(_prepare(dataclasses.replace(job, scratch=task.scratch)))
                )
                note.with_suffix(".new").rename(note)
    return task, json.loads(note.read_bytes())


def settings_read(kind: type[Task]) -> set[str] | None:
    """Those that the methods which prepare the data name as `self.settings.NAME`, or None if they may read any.

    They may if they hand on `self` or `self.settings`, or if their source cannot be seen.
    """
    read, seen, pending = set(), set(), ["__init__", "prepare", "defaults", "datasets"]
    while pending:
        seen.add(name := pending.pop())
        for member in (vars(base)[name] for base in kind.__mro__[:-1] if name in vars(base)):
            if isinstance(member, staticmethod | classmethod) or not hasattr(member, "__get__"):
                continue
            if (function := _function(member)) is None:
                return None
            parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
            for node, parent in parents.items():
                is_self = isinstance(node, ast.Name) and node.id == function.args.args[0].arg
                if not is_self and not (isinstance(node, ast.Call) and ast.unparse(node.func) == "super"):
                    continue
                if isinstance(parent, ast.Call) and ast.unparse(parent.func) == "type":
                    continue
                if not isinstance(parent, ast.Attribute) or parent.attr in ("__dict__", "__getattribute__"):
                    return None
                if parent.attr != "settings":
                    pending += {parent.attr} - seen
                elif (setting := getattr(parents[parent], "attr", "")) in kind.Settings.model_fields:
                    read.add(setting)
                else:
                    return None
    return read


def _function(member: Any) -> ast.FunctionDef | None:
    """A plain method's source."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        match ast.parse(textwrap.dedent(inspect.getsource(member))).body[0]:
            case ast.FunctionDef(decorator_list=[], args=ast.arguments(args=[_, *_], posonlyargs=[])) as function:
                return function
    return None


def _prepare(job: Job) -> Any:
    shutil.rmtree(job.scratch, ignore_errors=True)  # What a failed attempt left.
    job.scratch.mkdir()
    task = load_task(job)
    task.state = prepare_state(task)
    apply_defaults(task)
    randomness.seed_all(task.settings.seed)
    task.datasets()
    return task.state
