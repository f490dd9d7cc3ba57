"""Estimates whose right values can be worked out by hand. tests/gpu compares one with the pretend GPU."""

import os
import re

import pytest
import torch
import transformers

from support import blocks
from support.jobs import command
from support.media import reviews, tiny_decoder, write_records
from wellcar.base.errors import JobError
from wellcar.estimate.estimator import Estimator
from wellcar.estimate.machines import GIB, find_machine
from wellcar.staging.request import read_request
from wellcar.staging.resolve import resolve

WIDE = 32768
TASK = """
import torch
import wellcar

class Wide(wellcar.Task):
    def model(self):
        model = torch.nn.Linear(32768, 32768, bias=False) if self.settings.model is None else torch.nn.Linear(32768, 2)
        if self.settings.model == "reads_weights":
            model.weight.data /= model.weight.max().item()
        return model

    def dataset(self, channel):
        return torch.ones(40, 32768)

    def loss(self, model, batch):
        output = model(batch)
        if self.settings.model == "by_output":
            output = output[output > 0]
        if self.settings.model == "by_batch":
            output = output[batch[:, 0] > 0]
        if self.settings.model == "to_list":
            output.tolist()
        if self.settings.model == "names_cuda":
            output = output + torch.ones(1, device="cuda")
        if self.settings.model == "logs":
            print(output.sum().item())
        return output.mean()

class Own(Wide):
    def dataset(self, channel):
        return (torch.ones(32768) for _ in range(40))

    def optimizer(self, model):
        if self.settings.model == "lbfgs":
            return torch.optim.LBFGS(model.parameters())
        return {name: torch.optim.SGD(model.parameters(), momentum=0.9, fused=True) for name in "ab"}

    def train_step(self, run, batch):
        for optimizer in run.optimizers.values():
            optimizer.zero_grad()
            run.backward(loss := self.loss(run.model, batch))
            optimizer.step()
        return loss
"""


@pytest.fixture
def estimator(tmp_path):
    (tmp_path / "wide.py").write_text(TASK)
    (tmp_path / "scratch").mkdir()

    def make(hosts=1, **settings):
        words = command(**{"task": f"{tmp_path}/wide.py:Wide", "train": tmp_path / "wide.py", **settings})[2:]
        return Estimator(resolve(read_request(words, os.environ), tmp_path / "scratch"), hosts)

    return make


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    """A job whose model has 1.1 billion parameters, and no weights."""
    folder = tmp_path_factory.mktemp("lm")
    tiny_decoder(folder / "model", "llama")
    (folder / "model/model.safetensors").unlink()
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4, "vocab_size": 32000}
    transformers.LlamaConfig(num_key_value_heads=8, dtype="bfloat16", **sizes).save_pretrained(folder / "model")
    train = write_records(folder / "train.jsonl", [{"text": text} for text, _ in reviews(2000)])
    return {"task": "lm", "train": train, "model": folder / "model"}


@pytest.mark.parametrize(
    ("settings", "copies", "saved"),
    [
        ({}, 4, 3),
        ({"optimizer": "sgd", "momentum": 0}, 2, 1),
        # The step on all parameters at once makes a fifth.
        ({"optimizer": "rmsprop"}, 5, 3),
        ({"ema_decay": 0.9}, 5, 4),
    ],
)
def test_a_layer_takes_its_weights_their_gradients_and_the_optimizers_state(estimator, settings, copies, saved):
    found = estimator(precision="fp32", batch_size=8, **settings).on(find_machine("ml.p5.4xlarge"))
    assert found.footprint.peak == pytest.approx(copies * 4 * GIB, rel=0.001)
    assert found.needs.checkpoint == pytest.approx(saved * 4 * GIB, rel=0.001)
    # A product forwards and one backwards, since the input needs no gradient.
    assert found.footprint.epoch_flops == 40 * 2 * 2 * WIDE**2


def test_an_own_step_on_a_stream_is_estimated_with_all_its_optimizers(estimator, tmp_path):
    own = {"task": f"{tmp_path}/wide.py:Own", "precision": "fp32", "batch_size": 8}
    found = estimator(**own).on(find_machine("ml.p5.4xlarge"))
    assert found.footprint.peak == pytest.approx(4 * 4 * GIB, rel=0.001)
    assert found.needs.checkpoint == pytest.approx(3 * 4 * GIB, rel=0.001)
    assert found.footprint.epoch_flops == 2 * 8 * 2 * 2 * WIDE**2
    with pytest.raises(JobError, match="cannot be estimated: LBFGS"):
        estimator(**own, model="lbfgs").on(find_machine("ml.p5.4xlarge"))


def test_each_resource_can_be_what_is_lacking(estimator):
    job = estimator(precision="fp32")
    for described, lacks in [
        ("gpu_gib=19,memory_gib=20,disk_gib=60", []),
        ("gpu_gib=18,memory_gib=20,disk_gib=60", ["GPU memory"]),
        ("gpu_gib=19,memory_gib=18,disk_gib=60", ["host memory"]),
        ("gpu_gib=19,memory_gib=20,disk_gib=50", ["disk"]),
        ("gpus=0,memory_gib=20", ["host memory"]),
        ("gpus=0,memory_gib=40", []),
    ]:
        assert job.on(find_machine(described)).lacks == lacks, described


@pytest.mark.parametrize(
    ("model", "cause"),
    [("by_output", "calls index"), ("to_list", "calls tolist"), ("names_cuda", "names a CUDA device")],
)
def test_code_that_depends_on_the_weights_values_is_named(estimator, model, cause):
    with pytest.raises(JobError, match=rf"wide\.py, line \d+, {cause}"):
        estimator(model=model).on(find_machine("ml.g5.xlarge"))
    assert torch.ones(2).tolist() == [1, 1]


@pytest.mark.parametrize("model", ["by_batch", "reads_weights", "logs"])
def test_other_reading_of_values_is_estimated(estimator, model):
    found = estimator(model=model).on(find_machine("ml.g5.xlarge"))
    assert found.footprint.weights.parameters == 2 * WIDE + 2
    assert found.footprint.read_values == (model == "logs")


def test_ranks_whose_losses_talk_to_each_other_are_probed(estimator, capsys):
    machine = find_machine("gpus=2,gpu_gib=2.004,memory_gib=16")
    found = estimator(task=blocks.TASK, habit="own_collective", longest=200).on(machine)
    assert re.search(f"To fit in memory.* pieces of {found.footprint.micro_batch}", capsys.readouterr().err)


def test_the_target_machine_decides_the_precision_and_the_type_of_frozen_weights(estimator, lm):
    job = estimator(**lm, lora_rank=8)
    ampere, turing = (job.on(find_machine(name)).footprint for name in ("ml.g5.2xlarge", "ml.g4dn.2xlarge"))
    assert (ampere.precision, turing.precision) == ("bf16", "fp32")
    assert turing.weights.frozen == 2 * ampere.weights.frozen
    assert turing.micro_batch < ampere.micro_batch == 8
    packed = job.on(find_machine("ml.g5.2xlarge"), quantize="4bit").footprint
    assert packed.weights.parameters == ampere.weights.parameters
    linear = ampere.weights.frozen // 2 - 2 * 32000 * 4096 - 9 * 4096
    assert ampere.weights.frozen - packed.weights.frozen == linear * (2 - 1 / 2 - 4 / 64)


def test_a_mixture_of_experts_is_estimated_in_fp32(estimator, lm, tmp_path):
    model = tiny_decoder(tmp_path / "mixture", "llama")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 1000}
    transformers.MixtralConfig(num_attention_heads=4, num_key_value_heads=2, **sizes).save_pretrained(model)
    found = estimator(**lm | {"model": model}).on(find_machine("ml.g5.xlarge"))
    assert not found.lacks and found.footprint.peak > 4 * found.footprint.weights.trained


def test_hosts_share_the_state_under_fsdp_and_not_under_hsdp(estimator, lm):
    job, machine = estimator(hosts=2, **lm, max_length=64), find_machine("ml.g5.12xlarge")
    ddp, hsdp, fsdp = (job.on(machine, strategy=strategy) for strategy in ("ddp", "hsdp", "fsdp"))
    state = 4 * ddp.footprint.weights.trained
    assert ddp.lacks == ["GPU memory"]
    assert hsdp.footprint.peak - fsdp.footprint.peak == pytest.approx(state / 4 - state / 8, rel=0.25)
    assert hsdp.needs.stop_seconds == 2 * fsdp.needs.stop_seconds
