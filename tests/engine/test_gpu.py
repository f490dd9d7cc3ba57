"""What only a real GPU can show, with the most important first.

`make gpu` runs these with the packages of gpu/requirements.txt, so import no others here.
"""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import wellcar
from support import jobs
from support.callbacks import StopAt, with_callback
from support.convolutions import train_convolutions
from support.media import prepared, reviews, write_records
from support.real_jobs import write_models
from support.tagger import Tagger
from wellcar.engine.batches.transfer import Transfer
from wellcar.engine.distributed.world import World
from wellcar.engine.session import RunIO
from wellcar.worker.assembly import assemble

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
GPU = "cuda:0"
LM = {"task": "lm", "train": "reviews.jsonl", "model": "llama", "max_length": 128, "max_new_tokens": 2, "lr": 0.01}
JOBS = {
    "lm": (LM, "prompts.txt"),
    "lora": (LM | {"lora_rank": 8, "gradient_checkpointing": True}, "prompts.txt"),
    "text": ({"task": "text", "train": "reviews.csv", "target": "y", "model": "bert", "lr": 0.003}, "reviews.csv"),
    "image": ({"train": "images.npz", "augment": "shift,color"}, "images.npz"),
    "tabular": ({"train": "rows.csv", "target": "y"}, "rows.csv"),
}
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, labels, texts = tmp_path_factory.mktemp("data"), np.arange(400) % 2, reviews(400)
    noise = np.random.default_rng(0).integers(100, size=(400, 8, 8))
    np.savez(folder / "images.npz", x=(noise + 100 * labels[:, None, None]).astype(np.uint8), y=labels)
    (folder / "rows.csv").write_text("y,a\n" + "".join(f"{y},{y + n / 1000}\n" for n, y in enumerate(labels)))
    (folder / "reviews.csv").write_text("text,y\n" + "".join(f"{text},{label}\n" for text, label in texts))
    (folder / "prompts.txt").write_text("they saw\n")
    write_records(folder / "reviews.jsonl", [{"text": text} for text, _ in texts])
    write_models(folder, [text for text, _ in texts])
    return folder


@pytest.fixture(autouse=True)
def whole_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_alike(first, second):
    """A GPU's sums come in no fixed order. One step moves a weight by about 0.001."""
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=2e-4)


def assert_no_step_waits(run):
    shares, stepper = iter(run.state.batches), run.state.stepper
    assert stepper.optimizer.defaults["fused"]
    try:
        for step in range(1, 4):
            share = next(shares)
            loss, count = stepper.backward(share)
            stepper.update()
            run.state.meter.add(step, loss, count, share.samples, share.tokens, stepper.readings)
            torch.cuda.set_sync_debug_mode("error")  # The first step makes the optimizer's state.
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *((name, "ddp") for name in JOBS),
        *(pytest.param(name, "fsdp", marks=two_gpus) for name in ("lm", "lora", "image")),
    ],
)
def test_each_task_learns_on_every_gpu_resumes_and_predicts(data, tmp_path, name, strategy):
    settings, inputs = JOBS[name]
    job = settings | {"strategy": strategy, "trackers": "none", "output_dir": tmp_path, "schedule": "constant"}
    first = jobs.wellcar(cwd=data, epochs=1, **job)
    second = jobs.wellcar(cwd=data, epochs=6, **job)
    assert f" on {GPU} " in second.stderr and "Resumed from the checkpoint" in second.stderr
    assert ("processes." in second.stderr) == (torch.cuda.device_count() > 1 and name != "tabular")
    before, after = (jobs.metric_lines(run.stdout) for run in (first, second))
    if "val_accuracy" in after:
        assert max(after["val_accuracy"]) > 0.9
    else:
        assert min(after["val_loss"]) < before["val_loss"][0]
    assert after["peak_gpu_memory_mb"][0] > 0
    assert len(jobs.wellcar("predict", tmp_path / "model", inputs, cwd=data).stdout.splitlines()) > 1


def test_packed_rows_take_flash_attention_and_score_as_with_a_mask(data, tmp_path, capsys):
    def assembled(**settings):
        channels = {"train": data / "reviews.jsonl"}
        task = prepared("lm", tmp_path, channels, model=data / "llama", max_length=128, log_every=1, **settings)
        return assemble(task, World(torch.device(GPU)), RunIO(), None)

    flash, masked = assembled(), assembled(precision="fp32")
    assert "not flash attention" not in capsys.readouterr().err
    losses = [run.state.stepper.backward(next(iter(run.state.batches)))[0].item() for run in (flash, masked)]
    assert losses[0] == pytest.approx(losses[1], rel=0.002)
    found, exact = (torch.cat([one.flatten() for one in run.state.parallel.gradients()]) for run in (flash, masked))
    assert (found - exact).norm() < 0.05 * exact.norm()
    assert_no_step_waits(flash)


@pytest.mark.parametrize("precision", ["auto", "fp32", "tf32", "fp16"])
def test_it_trains_resumes_and_saves_for_the_cpu(train, precision):
    assert not train(with_callback(StopAt(8)), on=GPU, folder="run", precision=precision).complete
    result = train(on=GPU, folder="run", precision=precision)
    assert {tensor.device.type for tensor in result.weights.values()} == {"cpu"}
    whole = train(on=GPU, precision=precision)
    assert result.metrics["val_loss"] == pytest.approx(whole.metrics["val_loss"], rel=0.02)


@pytest.mark.parametrize("settings", [{}, {"prefetch": True}, {"precision": "fp16", "clip_norm": 1}])
def test_no_step_waits_for_the_gpu(session, settings):
    assert_no_step_waits(session(on=GPU, workers=0, **settings))


def test_prefetched_batches_arrive_whole_while_the_gpu_is_busy():
    transfer, busy, sums = Transfer(torch.device(GPU), prefetch=True), torch.ones(2048, 2048, device=GPU), []
    for number in range(30):
        batch = transfer({"plain": torch.full((1 << 20,), number), "expanded": torch.tensor([number]).expand(4)})
        for _ in range(5):
            busy @ busy
        sums.append(batch["plain"].sum() + batch["expanded"].sum())
    assert torch.stack(sums).tolist() == [number * ((1 << 20) + 4) for number in range(30)]


def test_arrays_that_fit_live_on_the_gpu():
    resident = wellcar.Arrays({"x": torch.arange(10)}, rows=[7, 8]).resident(torch.device(GPU), 1)
    assert (str(resident.columns["x"].device), resident.columns["x"].tolist()) == (GPU, [7, 8])


def test_prefetch_and_channels_last_resume_to_the_usual_weights(tmp_path):
    fast = {"prefetch": True, "channels_last": True, "checkpoint_dir": tmp_path}
    train_convolutions(GPU, callbacks=[StopAt(8)], **fast)
    assert_alike(train_convolutions(GPU, **fast), train_convolutions(GPU))


@pytest.mark.parametrize(
    ("mode", "piece"), [("default", 8), ("reduce-overhead", 8), ("reduce-overhead", 4), ("max-autotune", 8)]
)
def test_compiling_gives_the_usual_weights(mode, piece):
    torch.compiler.reset()
    graphs = counters["stats"]["unique_graphs"]
    compiled = train_convolutions(GPU, compile=True, compile_mode=mode, micro_batch_size=piece)
    assert counters["stats"]["unique_graphs"] > graphs
    assert_alike(compiled, train_convolutions(GPU))


def test_a_batch_that_the_gpu_cannot_hold_is_split(train, capsys):
    class Greedy(Tagger):
        def loss(self, model, batch):
            torch.empty(2**45 * (len(batch["ids"]) > 3), dtype=torch.uint8, device=GPU)
            return super().loss(model, batch)

    assert train(Greedy, on=GPU, epochs=1).complete
    assert "in pieces of 2" in capsys.readouterr().err


def test_a_profile_holds_the_gpus_kernels(train, tmp_path):
    train(on=GPU, folder="run", wellcar_profile=True)
    trace = json.loads(gzip.decompress((tmp_path / "run" / "profile.json.gz").read_bytes()))
    assert any(event.get("cat") == "kernel" for event in trace["traceEvents"])


@two_gpus
def test_two_gpus_over_nccl_give_the_weights_of_one(tmp_path):
    program = "from support.convolutions import *; train_convolutions('cuda', model_dir='model')"
    shared = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "WORLD_SIZE": "2", "NCCL_SOCKET_IFNAME": "lo"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    # Both ranks see the same batches, so their mean gradient is one rank's.
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    setup = "import os, torch; torch.cuda.set_device(int(os.environ['LOCAL_RANK'])); "
    setup += "torch.backends.cudnn.allow_tf32 = False; "
    ranks = [subprocess.Popen([sys.executable, "-c", setup + program], cwd=tmp_path, env=env) for env in environments]
    assert [rank.wait() for rank in ranks] == [0, 0]
    alone = dict(train_convolutions(GPU).cpu().state_dict())
    torch.testing.assert_close(jobs.weights(tmp_path / "model"), alone, rtol=0, atol=2e-4)
