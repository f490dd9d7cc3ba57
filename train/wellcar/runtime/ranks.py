"""Which ranks run on this host, and the environment of each: torchrun's variables, threads and the GPU driver."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path

import psutil

from wellcar.job import console, machine
from wellcar.job.errors import UserError
from wellcar.job.gpus import count_gpus
from wellcar.job.job import Cluster, Job
from wellcar.job.settings import Settings
from wellcar.runtime import nccl_log
from wellcar.runtime.driver import driver_environment, torch_cuda
from wellcar.runtime.peers import Peers


def count_processes(settings: Settings, cluster: Cluster, gpus: int) -> int:
    """The number of ranks that this supervisor starts."""
    if cluster.local_rank is not None:
        if gpus > cluster.local_size and cluster.leads:
            console.warn(
                f"This host has {gpus} GPUs. If the launcher starts only one process on each host, the others are "
                f"idle: set processes to {gpus} to use them."
            )
        return 1
    usable = min(gpus, 1) if ":" in settings.device else gpus
    if settings.processes and 0 < usable < settings.processes:
        raise UserError(f"processes is {settings.processes}, but each needs a GPU, and this job has {usable} here.")
    return settings.processes or usable or 1


def check_gpus(settings: Settings) -> tuple[int, dict[str, str]]:
    """The number of GPUs to use, and the variables that their driver needs."""
    gpus = 0 if settings.device == "cpu" else count_gpus(os.environ)
    return gpus, driver_environment(os.environ, torch_cuda()) if gpus else {}


def fit_processes(job: Job, processes: int) -> int:
    """A table's network is so small that the GPUs would spend longer on exchanging gradients than on finding them."""
    if job.settings.task != "tabular" or job.settings.processes or job.settings.strategy != "ddp" or processes == 1:
        return processes
    console.say(f"The tabular task uses one of this host's {processes} GPUs. Set processes to use more.")
    return 1


def gpu_defaults(ranks: int, scratch: Path) -> dict[str, str]:
    """For the `ranks` workers of a task on this host's GPUs. The user's own variables win."""
    # Each rank's compiler would start a process for every core.
    defaults = {"TORCHINDUCTOR_COMPILE_THREADS": str(min(32, max(1, machine.cpu_count() // ranks)))}
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # Batches of changing sizes otherwise leave the memory in fragments.
        defaults["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    defaults |= nccl_log.environment(os.environ, scratch)
    return {name: value for name, value in defaults.items() if name not in os.environ}


def rank_environments(
    cluster: Cluster, processes: int, peers: Peers, driver: Mapping[str, str]
) -> list[dict[str, str]]:
    launched = cluster.local_rank is not None
    local_size = cluster.local_size if launched else processes
    defaults = {}
    # torch counts physical cores, which is right for one process, but it does not see a container's CPU quota.
    if local_size > 1 or machine.cpu_count() < (os.cpu_count() or 1):
        defaults["OMP_NUM_THREADS"] = str(max(1, machine.cpu_count() // local_size))
    if cluster.size * processes > 1:
        # Or each rank warns, from C++, about a DDP option that exact resuming needs.
        defaults["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    if cluster.size * processes > 1 and (interface := _interface(cluster.interface, peers.own_address)):
        defaults["GLOO_SOCKET_IFNAME"] = defaults["NCCL_SOCKET_IFNAME"] = interface
    shared = {
        **defaults,
        **os.environ,
        **driver,
        "WORLD_SIZE": str(cluster.size * processes),
        "LOCAL_WORLD_SIZE": str(local_size),
        "MASTER_ADDR": peers.master_address,
        "MASTER_PORT": str(cluster.port),
        "PYTHONUNBUFFERED": "1",
    }
    return [
        {**shared, "RANK": str(cluster.index * processes + index), "LOCAL_RANK": str(cluster.local_rank or index)}
        for index in range(processes)
    ]


def _interface(named: str | None, address: str) -> str | None:
    """The one that the platform names may not exist. The one that reaches the other hosts always does."""
    interfaces = psutil.net_if_addrs()
    if named in interfaces and address != "127.0.0.1":
        return named
    for name, entries in interfaces.items():
        if any(entry.family in (socket.AF_INET, socket.AF_INET6) and entry.address == address for entry in entries):
            return name
    return None
