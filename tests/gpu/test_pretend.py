"""The pretend GPU catches the faults that are planted here, so its silence elsewhere means something."""

import json

from support.gpus import events, run_ranks, waits_in_steps

FAULTS = """
    import json, os, torch, torch.distributed as dist
    from torch.nn.attention.varlen import varlen_attn

    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    there, here = torch.ones(2, device="cuda"), torch.ones(2)
    heads, starts = torch.ones(2, 1, 8, device="cuda"), torch.arange(0, 3, 2, dtype=torch.int32, device="cuda")
    faults = {
        "mixed": lambda: there + here,
        "other gpu": lambda: there + torch.ones(2, device=f"cuda:{1 - rank}"),
        "model left behind": lambda: torch.nn.Linear(2, 2)(there),
        "numpy": there.numpy,
        "nccl": lambda: dist.all_reduce(here),
        "nccl subgroup": lambda: dist.all_reduce(here, group=dist.new_group()),
        "fp32 flash": lambda: varlen_attn(heads, heads, heads, starts, starts, 2, 2),
        "too large": lambda: torch.empty(3 << 20, dtype=torch.uint8, device="cuda"),
        "sound": lambda: (
            [torch.empty(1 << 20, dtype=torch.uint8, device="cuda").sum() for _ in range(5)],
            there * torch.tensor(2.0),
            dist.all_reduce(there),
            dist.all_reduce(here, group=dist.new_group(backend="gloo")),
        ),
    }
    found = {}
    for name, fault in faults.items():
        try:
            fault()
        except (RuntimeError, TypeError) as error:
            found[name] = str(error)
    print(json.dumps(found))
"""
WAITS = """
    import torch
    there = torch.ones(2, device="cuda", requires_grad=True)
    there.sum().item()
    there.tolist()
    there[there > 0]
    there.cpu()
    torch.tensor([1], device="cuda")
    torch.ones(2).to("cuda", non_blocking=True)
    torch.ones(2).pin_memory().to("cuda", non_blocking=True)
    def step():
        there.sum().backward()
        return bool(there[0])
    [step() for _ in range(8)]
"""


def test_it_refuses_what_cuda_and_nccl_refuse(tmp_path):
    for printed in run_ranks(FAULTS, tmp_path, 2, PRETEND_GPU_MB=2):
        found = json.loads(printed.splitlines()[-1])
        assert all("on the same device" in found.pop(name) for name in ("mixed", "other gpu", "model left behind"))
        assert all("over NCCL" in found.pop(name) for name in ("nccl", "nccl subgroup"))
        assert "Use Tensor.cpu()" in found.pop("numpy")
        assert "only support fp16 and bf16" in found.pop("fp32 flash")
        assert "out of memory" in found.pop("too large")
        assert found == {}


def test_it_counts_each_wait_by_its_line(tmp_path):
    run_ranks(WAITS, tmp_path)
    assert [wait["line"] for wait in events(tmp_path / "gpu", "wait")] == [4, 5, 6, 7, 8, 9, *[13] * 8]
    assert [function for _, function in waits_in_steps(tmp_path / "gpu")] == ["step"]


def test_a_task_that_leaves_a_tensor_on_the_host_fails_through_the_entrypoint(on_gpus):
    failure = on_gpus(1, expect=1, habit="host_tensor").failure
    assert failure.startswith("RuntimeError: Expected all tensors to be on the same device")
    assert "batch = batch + torch.ones(WIDTH)" in failure
