"""Defaults on more GPUs than a batch can keep busy, and which GPU each rank takes."""

import pytest
import torch
from torch import nn

from support.checkpoints import newest
from support.gpus import events, run_ranks
from support.jobs import metric_lines, read_json
from support.media import prepared
from wellcar.engine.checkpoint.checkpoints import Checkpoints
from wellcar.engine.distributed import batch_norm
from wellcar.storage.store import FolderStore
from wellcar.supervisor import ranks
from wellcar.worker.defaults import settle_defaults

NORMS = """
    import copy, json, os, torch, torch.distributed as dist
    from timm.layers import BatchNormAct2d
    from torch import nn
    from wellcar.engine.distributed.batch_norm import SharedBatchNorm

    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), BatchNormAct2d(3), nn.Flatten(), nn.BatchNorm1d(12, affine=False)]
    whole, images, mix = nn.Sequential(*layers).cuda(), (torch.randn(5, 2, 4, 4) + 9).cuda(), torch.randn(5, 12).cuda()
    shared = copy.deepcopy(whole)
    (whole(images) * mix).sum().backward()
    # The last rank has a filler.
    rows, samples = [(slice(0, 3), 3), (slice(3, 5), 2), (slice(0, 2), 0)][rank]
    with SharedBatchNorm(samples):
        loss = (shared(images[rows]) * mix[rows]).sum()
    (loss * bool(samples)).backward()
    for ours, theirs in zip(shared.parameters(), whole.parameters()):
        dist.all_reduce(ours.grad)
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad.cpu(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(shared.cpu().state_dict(), whole.cpu().state_dict())
    print("alike")
"""


def test_shared_batch_norm_is_that_of_the_whole_batch_without_its_fillers(tmp_path):
    assert [text.split()[-1] for text in run_ranks(NORMS, tmp_path, 3)] == ["alike"] * 3


def test_a_compiled_model_shares_its_batch_norm_too(monkeypatch):
    other_rank = torch.tensor([[2.0], [6.0], [18.0]])  # The count, sum and squares of two samples of 3.
    monkeypatch.setattr(batch_norm, "_summed", lambda own: own + other_rank)
    norm = nn.BatchNorm1d(1, momentum=1)
    with batch_norm.SharedBatchNorm(2):
        found = torch.compile(lambda values: norm(values) + 1, backend="aot_eager")(torch.ones(2, 1))
    assert (norm.running_mean.item(), found.flatten().tolist()) == (2, pytest.approx([0, 0], abs=1e-4))


def test_the_image_task_keeps_the_statistics_of_the_whole_batch(on_gpus, real):
    job = {**real.image, "cwd": real.folder, "batch_size": 8, "max_steps": 1, "augment": "none", "precision": "fp32"}
    two, one = on_gpus(2, "two", **job), on_gpus(0, "one", **job)
    assert "batch norm takes its statistics from all processes together" in two.stderr
    found, expected = (torch.load(run.output / "model" / "model.pth") for run in (two, one))
    names = [name for name in expected if "running_" in name]
    assert names
    torch.testing.assert_close(*({name: state[name] for name in names} for state in (found, expected)))


def test_ranks_that_share_batch_norm_keep_in_step_when_one_has_only_a_filler(on_gpus, real):
    job = {**real.image, "cwd": real.folder, "validation_fraction": 0, "batch_size": 14, "epochs": 1}
    assert 240 % job["batch_size"] == 2
    assert len(metric_lines(on_gpus(2, stall_timeout=30, **job).stdout)["loss"]) == 1


@pytest.mark.parametrize(
    ("size", "stored", "expected"),
    [(8, None, 8), (16, None, 16), (4, {"batch_size": 16}, 16), (16, {"batch_size": 8}, 8), (16, {}, 8)],
)
def test_lms_default_batch_has_a_row_for_each_rank_that_it_began_on(real, tmp_path, size, stored, expected):
    task = prepared("lm", tmp_path, {"train": real.folder / "manual.jsonl"}, model=real.folder / "llama")
    task.settings = task.Settings(task="lm", model=task.settings.model)
    settle_defaults(task, size, stored)
    assert task.settings.batch_size == expected


def test_a_default_batch_that_grew_is_kept_on_fewer_ranks(on_gpus, real, tmp_path):
    job = {**real.tabular, "cwd": real.folder}
    del job["batch_size"]
    first = on_gpus(0, max_steps=1, **job)
    file, state = max(first.output.glob("checkpoints/*/step-*")), newest(first.output)
    assert state["defaults"]["batch_size"] == 32
    state["defaults"]["batch_size"] = 40
    Checkpoints(FolderStore(str(file.parent)), 1).write(1, state)
    resumed = on_gpus(0, max_steps=2, **job)
    assert "4 batches of size 40" in resumed.stderr
    assert read_json(resumed.output / "model" / "model.json")["settings"]["batch_size"] == 40


def test_ranks_that_have_no_sample_are_named(on_gpus):
    warning = "A batch has 1 sample, so 1 of the 2 processes compute nothing that counts. Raise batch_size to 2"
    assert warning in on_gpus(2, batch_size=1, max_steps=2).stderr


def test_a_table_takes_one_gpu_of_eight(on_gpus, real):
    run = on_gpus(8, cwd=real.folder, epochs=1, **real.tabular)
    assert "The tabular task uses one of this host's 8 GPUs." in run.stderr
    assert [event["gpu"] for event in events(run.log, "context")] == [0]
    assert len(metric_lines(run.stdout)["loss"]) == 1


def test_each_rank_keeps_to_its_own_gpu_even_as_the_task_is_imported(on_gpus):
    run = on_gpus(2, env={"AT_IMPORT": 1}, max_steps=1)
    assert sorted((event["rank"], event["gpu"]) for event in events(run.log, "context")) == [(0, 0), (1, 1)]


def test_more_ranks_than_cuda_has_gpus_are_refused(on_gpus):
    failure = on_gpus(2, expect=2, env={"CUDA_VISIBLE_DEVICES": "0,5"}).failure
    assert failure.startswith("This host has 2 processes, each of which needs a GPU, but CUDA shows 1.")


def test_the_allocator_and_the_compiler_get_defaults_unless_the_user_has_set_them(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks.machine, "cpu_count", lambda: 96)
    found = ranks.gpu_defaults(8, tmp_path)
    assert (found["PYTORCH_ALLOC_CONF"], found["TORCHINDUCTOR_COMPILE_THREADS"]) == ("expandable_segments:True", "12")
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "TORCHINDUCTOR_COMPILE_THREADS", "NCCL_DEBUG"):
        monkeypatch.setenv(name, "theirs")
    assert ranks.gpu_defaults(8, tmp_path) == {}
