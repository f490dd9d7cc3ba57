"""NCCL, played by gloo. It takes no tensor from the host, keeps a log, and can be told to hang."""

import itertools
import os
import socket

import torch.distributed as dist

from pretend import record

_groups = []
_numbers = itertools.count(1)


def install():
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init(backend=None, *args, **kwargs):
        init_process_group("gloo", *args, **kwargs)
        if backend == "nccl":
            _groups.append(dist.group.WORLD)
            timeout = kwargs.get("timeout") or (args[1] if args[1:] else None)
            record.note("nccl", timeout=timeout and timeout.total_seconds())

    def new(*args, backend=None, **kwargs):
        group = new_group(*args, backend="gloo", **kwargs)
        if "nccl" in str(backend) or (backend is None and _groups):
            _groups.append(group)
        return group

    dist.init_process_group = init
    dist.new_group = dist.distributed_c10d.new_group = dist.device_mesh.new_group = new


def launch(name, group, tensors, from_host):
    """Called before each collective of any group."""
    if not any(group is known for known in _groups):
        return
    if from_host:
        raise RuntimeError(f"No backend type associated with device type cpu ({name} over NCCL)")
    ranks, size = dist.get_process_group_ranks(group), max(tensor.nbytes for tensor in tensors)
    record.note("collective", name=name, ranks=ranks, type=str(tensors[0].dtype), bytes=size)
    number = next(_numbers)
    if number == 1:
        _log("INFO", "Using network Socket")
    if number == int(os.environ.get("PRETEND_NCCL_HANG", 0)):
        _log("WARN", f"Rank {dist.get_rank()} cannot reach its peer")
        while True:  # CUDA waits by spinning.
            pass


def _log(level, message):
    shown = {"WARN": ["WARN"], "INFO": ["WARN", "INFO"]}.get(os.environ.get("NCCL_DEBUG"), [])
    if level in shown:
        name = os.environ.get("NCCL_DEBUG_FILE", "/dev/stdout")
        with open(name.replace("%p", str(os.getpid())).replace("%h", socket.gethostname()), "a") as file:
            file.write(f"\nhost:{os.getpid()}:1 [0] transport.cc:1 NCCL {level} {message}\n")
