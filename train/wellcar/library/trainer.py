"""The library's one class."""

import contextlib
import dataclasses
import os
import re
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wellcar.base import console, secrets, streams
from wellcar.base.errors import JobError, UserError
from wellcar.engine import randomness
from wellcar.engine.batches.loader import LoaderBatches
from wellcar.engine.checkpoint.checkpoints import Checkpoints
from wellcar.engine.device import choose_device
from wellcar.engine.diagnostics import histogram_callbacks
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.distributed.world import World, join_world
from wellcar.engine.optimizers import fit_state
from wellcar.engine.session import Result, RunIO, Session
from wellcar.engine.task import Callback, Metric
from wellcar.job.fingerprint import Identity
from wellcar.journal.writer import Journal
from wellcar.library.fingerprint import identify
from wellcar.library.objective import NetworkTask
from wellcar.platforms.platform import Platform
from wellcar.settings.schema import Settings
from wellcar.settings.values import validate
from wellcar.staging.place import checkpoint_location
from wellcar.staging.request import find_platform
from wellcar.storage.checkpoint_folder import job_store, say_what_differs, start_over
from wellcar.storage.location import check_writable, local_folder
from wellcar.supervisor.outcome import Outcome, explain, stopped_by
from wellcar.supervisor.record import Record
from wellcar.supervisor.stop import Deadline
from wellcar.tracking.user_log import JOURNAL_VARIABLE, attach
from wellcar.worker.train import run_session

# Settings that the objects given to `run`, or the way that the program was started, already decide.
_DECIDED = {
    **dict.fromkeys(("train", "test", "target", "batch_size", "workers"), "the DataLoader decides that"),
    **{
        prefix + name: "the DataLoader decides that"
        for name in ("stream", "stream_cache")
        for prefix in ("", "wellcar_")
    },
    **dict.fromkeys(("task", "model", "init_from", "resume_from"), "the network that you pass decides that"),
    **dict.fromkeys(("optimizer", "momentum", "weight_decay"), "the optimizer that you pass decides that"),
    **dict.fromkeys(("processes", "strategy", "hosts", "host_rank"), "start the program with torchrun, for DDP"),
    **dict.fromkeys(("gather_fp32", "wellcar_gather_fp32"), "only the wellcar command shards a model"),
    **dict.fromkeys(("master_addr", "master_port"), "start the program with torchrun, for DDP"),
    **dict.fromkeys(("peer_timeout", "join_timeout"), "only the wellcar command has a supervisor"),
    "validation": "pass a DataLoader to run(validation=...)",
    **dict.fromkeys(("script", "script_args", "source_dir"), "only the wellcar command starts programs"),
    **{
        prefix + name: "only the wellcar command starts programs"
        for name in ("command", "auto_resume", "prove_resume", "metric_patterns")
        for prefix in ("", "wellcar_")
    },
    "config": "pass the settings as keyword arguments",
}


class Trainer:
    """Trains a network on wellcar's loop. Keyword arguments are wellcar's settings.

    `azureml_run` and `wandb_run` are run objects of your own to log to. They are never ended.
    """

    def __init__(
        self, *, callbacks: Sequence[Callback] = (), azureml_run: Any = None, wandb_run: Any = None, **settings: Any
    ) -> None:
        secrets.remember(settings)
        secrets.remember_environment(os.environ)
        for name in settings.keys() & _DECIDED.keys():
            raise UserError(f"Trainer does not take {name}: {_DECIDED[name]}.")
        device = settings.pop("device", None)
        self._device = "auto" if device is None else device
        self._settings = validate(Settings, {**settings, "precision": settings.get("precision") or "fp32"})
        self._callbacks, self._live = list(callbacks), {"azureml": azureml_run, "wandb": wandb_run}

    def run(
        self,
        dataloader: Iterable[Any],
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_func: Callable[..., Any] | None = None,
        num_epochs: int | None = None,
        device: str | torch.device | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        *,
        validation: Iterable[Any] | None = None,
        metrics: Metric | Mapping[str, Metric] | Iterable[Metric] = (),
    ) -> dict[str, float]:
        """Train, and return the metrics of the weights that `network` is left with.

        A batch is `(features, target)`, a longer tuple, a dict or one tensor. With no `loss_func`, the network returns
        its loss.

        After SIGTERM it saves and raises SystemExit(143); after Ctrl-C it saves and raises KeyboardInterrupt.
        """
        streams.open_closed()
        settings = self._settings
        if num_epochs is not None:
            settings = settings.model_copy(update={"epochs": validate(Settings, {"epochs": num_epochs}).epochs})
        if isinstance(network, nn.parallel.DistributedDataParallel):
            network = network.module
        task = NetworkTask(network, loss_func, metrics)
        task.settings = settings
        if task.metrics() and validation is None:
            raise UserError("metrics are taken on validation data: pass a DataLoader as validation= too.")
        if settings.wellcar_profile and not settings.output_dir and JOURNAL_VARIABLE not in os.environ:
            raise UserError("profile writes its trace into the output folder: pass output_dir= too.")
        if settings.wellcar_on_divergence == "rewind" and isinstance(dataloader, Iterator):
            raise UserError("on_divergence rewind reads batches again, which an iterator cannot. Pass a DataLoader.")
        _check_optimizer(optimizer, network)
        chosen = choose_device(self._device if device is None else device)
        world = join_world(chosen, stall_timeout=settings.stall_timeout)
        if not world.is_main:
            console.mute()
        folder = local_folder("model_dir", model_dir or settings.model_dir)
        if settings.register_model and not folder and JOURNAL_VARIABLE not in os.environ:
            raise UserError("register_model registers the saved model: pass model_dir= too.")
        if folder and world.is_main:
            check_writable("model_dir", folder)
        loaders = {"train": dataloader, **({} if validation is None else {"validation": validation})}
        location = checkpoint_location(settings.checkpoint_dir)
        identity = (
            identify(settings, loaders, network, optimizer, loss_func, world.size) if location else Identity({}, {})
        )
        with contextlib.ExitStack() as cleanup:
            record, io = self._open_run(cleanup, settings, world, location, identity, type(network).__name__)
            deadline = Deadline(settings.stop_timeout or (_platform() if record else Platform).stop_timeout)
            try:
                session = self._session(task, network, optimizer, loaders, world, io)
                if session.loop.schedule.active:
                    cleanup.callback(session.loop.schedule.scale, 1)
                outcome, result = run_session(session, folder, partial(_without_wrappers, network))
                deadline.begin(session.loop.stop.signal)
            except BaseException as error:
                outcome = _ending(error)
                raise
            finally:
                attach(None)
                if outcome.stopped:
                    deadline.begin(outcome.code - 128)
                if record:
                    record.close(outcome)
                    record.deliver(deadline.left("library"))
            unregistered = record and record.registration_failure(outcome)
        if folder and result.complete:
            console.say(f"Model: {folder}")
        # A signal that came too late to cut this run short must still end the program.
        if deadline.signal:
            raise KeyboardInterrupt if deadline.signal == signal.SIGINT else SystemExit(128 + deadline.signal)
        if unregistered:
            raise JobError(unregistered)
        return result.metrics

    def _open_run(
        self,
        cleanup: contextlib.ExitStack,
        settings: Settings,
        world: World,
        location: str | None,
        identity: Identity,
        name: str,
    ) -> tuple[Record | None, RunIO]:
        """Start a run's record, or join that of the job which this program runs inside."""
        store = job_store(location, identity) if location else None
        checkpoints = Checkpoints(store, settings.keep_checkpoints) if store else None
        if not world.is_main:
            return None, RunIO(None, checkpoints)
        if location:
            say_what_differs(identity, [location])
        if joined := os.environ.get(JOURNAL_VARIABLE):
            if store and settings.fresh:
                start_over(store)
            return None, RunIO(Journal(Path(joined)), checkpoints)
        output = local_folder("output_dir", settings.output_dir)
        folder = output or Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="wellcar-")))
        record = Record(folder, store, settings)
        cleanup.callback(record.release)
        platform = _platform()
        name = settings.run_name or platform.job_name or name
        # One platform job may call `run` many times, and `fresh` holds for each.
        record.open(name, identity, dataclasses.replace(platform, job_name=None), None, self._live)
        return record, RunIO(record.journal, checkpoints, attended=platform.attended)

    def _session(
        self,
        task: NetworkTask,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        loaders: Mapping[str, Any],
        world: World,
        io: RunIO,
    ) -> Session:
        settings, journal = task.settings, io.journal
        attach(journal, lambda: io.heartbeat.step)
        if "seed" in settings.model_fields_set:
            randomness.seed_all((settings.seed + world.rank) % 2**32, world.device)
        for group in optimizer.param_groups if "lr" in settings.model_fields_set else ():
            group["lr"] = settings.lr
        parallel = Parallel(task, network if network.training else network.train(), world)
        if isinstance(task.loss_func, nn.Module):
            task.loss_func.to(world.device)  # Its class weights.
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # This moves its state to its parameters' device.
            fit_state(optimizer)
        sets = {"train": LoaderBatches(loaders["train"], settings, world)}
        if "validation" in loaders:
            sets["validation"] = LoaderBatches(loaders["validation"], settings, world, beside=sets["train"])
        for name, batches in sets.items():
            task.take_from(batches, world, trains=name == "train")
        callbacks = [*self._callbacks, *task.callbacks(), *(histogram_callbacks(settings, journal) if journal else ())]
        session = Session(parallel, {"": optimizer}, sets, callbacks, io, keep_best=False)
        if io.checkpoints and (checkpoint := io.checkpoints.newest(world=world)):
            session.state.load_state_dict(checkpoint)
        return session


def _platform() -> Platform:
    platform: Platform = find_platform(os.environ).read(os.environ)
    return platform


def _check_optimizer(optimizer: torch.optim.Optimizer, network: nn.Module) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    trainable = {id(parameter) for parameter in network.parameters() if parameter.requires_grad}
    if trainable and not trainable & held:
        raise UserError(
            "The optimizer holds none of this network's parameters, so nothing would be learned. "
            "Make it from network.parameters(), after the network."
        )


def _without_wrappers(network: nn.Module, result: Result) -> Result:
    prefix = "module." if isinstance(network, nn.DataParallel) else ""
    weights = result.weights.items()
    plain = {re.sub(r"(^|(?<=\.))_orig_mod\.", "", name).removeprefix(prefix): value for name, value in weights}
    return dataclasses.replace(result, weights=plain)


def _ending(error: BaseException) -> Outcome:
    if isinstance(error, KeyboardInterrupt):
        return stopped_by(signal.SIGINT)
    # This is how Ray Tune ends a trial early.
    if isinstance(error, SystemExit) and not error.code:
        return Outcome()
    return explain(error)
