"""Start a private Ray on this machine, or join a cluster, and work out how many trials fit."""

import contextlib
import logging
import os
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wellcar.base import machine
from wellcar.base.errors import JobError, UserError, require
from wellcar.settings.sweep import SweepSettings

_QUIET = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
# Only orders travel through it. Ray would otherwise reserve a third of the memory.
_OBJECT_STORE_BYTES = 100 << 20
# A socket's path may have about 104 characters, and Ray adds 70 to its folder's.
_LONGEST_TEMP = 18


@dataclass(frozen=True)
class Resources:
    """What each trial gets of the cluster."""

    slots: int
    cpus: int
    gpus: float
    environ: Mapping[str, str]


def load_ray(settings: SweepSettings) -> None:
    os.environ.update(_QUIET)
    if not settings.address:
        # Ray runs whatever code it is sent. Unless this is set as it is imported, it listens on the network.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # A busy machine, or an image that is still being fetched, needs longer than Ray's half minute.
        os.environ.setdefault("RAY_raylet_start_wait_time_s", "300")
        # Ray lowers its workers' priority, which would put training behind the trackers' clients.
        os.environ.setdefault("RAY_worker_niceness", "0")
    elif "://" in settings.address:
        raise UserError(f"address is {settings.address}. Run this on a node of the cluster, with HOST:PORT or auto.")
    require("optuna", "tune")
    require("ray.tune", "tune")


@contextlib.contextmanager
def ray_cluster(settings: SweepSettings, gpus: int, on_cpu: bool) -> Iterator[Resources]:
    import ray

    options = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    with contextlib.ExitStack() as cleanup:
        environ = {}
        if settings.address:
            cleanup.callback(ray.shutdown)
            _join(settings.address, options)
        else:
            parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP else "/tmp"
            folder = cleanup.enter_context(tempfile.TemporaryDirectory("", "ray-", parent, ignore_cleanup_errors=True))
            cleanup.callback(ray.shutdown)
            environ = {"HOME": os.path.expanduser("~")}
            cpus = max(machine.cpu_count(), (settings.parallel or 1) * (settings.cpus_per_trial or 1))
            _start(Path(folder), {**options, "num_cpus": cpus, "num_gpus": gpus})
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield share_out(settings, nodes, on_cpu, environ)


def share_out(
    settings: SweepSettings, nodes: Sequence[Mapping[str, float]], on_cpu: bool, environ: Mapping[str, str]
) -> Resources:
    gpus = settings.gpus_per_trial
    if on_cpu or gpus is None:
        gpus = 0 if on_cpu else int(any(node.get("GPU") for node in nodes))
    usable = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpus]
    most = min(settings.parallel or settings.trials, settings.trials)
    places = [min(most, int(node["GPU"]) * int(1 / gpus) if gpus else int(node["CPU"])) for node in usable]
    shares = [int(node["CPU"]) // count for node, count in zip(usable, places, strict=True)]
    cpus = settings.cpus_per_trial or max(1, min(shares, default=1))
    fit = sum(min(count, int(node["CPU"]) // cpus) for node, count in zip(usable, places, strict=True))
    if settings.address and settings.parallel:
        fit = most  # The cluster may grow to meet the demand.
    if not fit:
        advice = ", or set parallel to wait for it to scale up" if settings.address else ""
        raise UserError(
            f"A trial needs {cpus} CPUs and {gpus:g} GPUs, and no machine has that. "
            f"Lower cpus_per_trial or gpus_per_trial{advice}."
        )
    return Resources(min(fit, most), cpus, gpus, environ)


def _start(folder: Path, options: dict[str, Any]) -> None:
    """Even with usage statistics off, Ray asks three clouds' metadata addresses unless HOME has a cluster config."""
    import ray

    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = os.path.expanduser("~")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(folder))
    try:
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            # A device that looks like a TPU would be looked up at a metadata address too.
            resources={"TPU": 0},
            # A Ray that no longer knows these two refuses to start, which is better than listening on the network.
            _node_ip_address="127.0.0.1",
            _temp_dir=str(folder),
            **options,
        )
    except Exception as error:
        raise JobError(f"Ray did not start: {error}") from error
    finally:
        os.environ["HOME"] = home


def _join(address: str, options: dict[str, Any]) -> None:
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and int(port) < 2**16):
        raise UserError(f"address is {address!r}. Give the HOST:PORT that `ray start --head` printed, or auto.")
    try:
        if address != "auto":
            # Ray itself would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), 30).close()
        ray.init(address, **options)
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot join the Ray cluster at {address}: {error}. Check that it runs, from here.") from None
