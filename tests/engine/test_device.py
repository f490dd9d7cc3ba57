import subprocess
import sys

import pytest
import torch

import wellcar
from support.callbacks import StopAt
from support.convolutions import train_convolutions
from support.jobs import assert_same_weights, weights
from wellcar.engine.device import choose_precision, matrix_products


@pytest.mark.parametrize("asked", [{"channels_last": True}, {"layout": torch.channels_last}])
def test_weights_that_are_channels_last_resume_exactly_under_a_fused_step(tmp_path, asked):
    whole = train_convolutions(**asked)
    assert not whole[0].weight.is_contiguous()
    train_convolutions(checkpoint_dir=tmp_path, callbacks=[StopAt(8)], **asked)
    assert_same_weights(train_convolutions(checkpoint_dir=tmp_path, **asked).state_dict(), whole.state_dict())


def test_a_job_resumes_in_the_other_layout_and_saves_plain_weights(tmp_path):
    train_convolutions(checkpoint_dir=tmp_path, callbacks=[StopAt(8)])
    train_convolutions(checkpoint_dir=tmp_path, channels_last=True, model_dir=tmp_path / "model")
    saved = weights(tmp_path / "model")
    assert all(tensor.is_contiguous() for tensor in saved.values())
    torch.testing.assert_close(saved, dict(train_convolutions().state_dict()), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("major", "auto", "tf32"), [(7, "fp32", "fp32"), (8, "bf16", "tf32"), (9, "bf16", "tf32")])
def test_the_precision_follows_the_gpu(monkeypatch, major, auto, tf32):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    found = [choose_precision(wanted, torch.device("cuda")) for wanted in ("auto", "tf32", "fp32", "fp16")]
    assert found == [auto, tf32, "fp32", "fp16"]


def test_a_gpu_s_settings_change_nothing_on_the_cpu():
    found = train_convolutions(precision="tf32", prefetch=True)
    assert_same_weights(found.state_dict(), train_convolutions().state_dict())


def test_tf32_does_not_outlast_the_run():
    with pytest.raises(KeyError), matrix_products("tf32"):
        assert torch.backends.cuda.matmul.allow_tf32
        raise KeyError
    assert not torch.backends.cuda.matmul.allow_tf32


def test_tf32_leaves_a_choice_that_was_made_by_the_newer_switches():
    program = (
        "import torch; from wellcar.engine.device import matrix_products as products;"
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'\n"
        "with products('tf32'): print(torch.backends.cuda.matmul.fp32_precision)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "tf32\n"


def test_an_optimizer_that_keeps_state_under_a_name_resumes(tmp_path):
    class Counting(torch.optim.SGD):
        def step(self):
            self.state["steps"] = self.state.get("steps", torch.zeros(())) + 1
            super().step()

    network = torch.nn.Linear(1, 1)
    optimizer, batches = Counting(network.parameters()), [(torch.ones(1, 1), torch.ones(1, 1))]
    for epochs in (2, 3):
        wellcar.Trainer(checkpoint_dir=tmp_path).run(batches, network, optimizer, torch.nn.MSELoss(), epochs)
    assert optimizer.state["steps"] == 3


def test_a_model_of_torch_s_own_classes_is_compiled(monkeypatch):
    graphs, real = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda call, mode: real(call, backend=lambda one, _: graphs.append(one) or one)
    )
    graphed = {"compile": True, "compile_mode": "reduce-overhead"}
    found = train_convolutions(micro_batch_size=4, **graphed)
    assert graphs
    assert_same_weights(found.state_dict(), train_convolutions(micro_batch_size=4).state_dict())
