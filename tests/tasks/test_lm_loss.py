"""The chunked loss gives what the model's own logits give, and holds only a few of them at a time."""

import json

import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from support.decoders import VOCABULARY, batch_of, chunked_loss, decoder, gradient_of, own_loss
from support.gpus import run_ranks
from support.media import prepared, tiny_decoder, write_records
from wellcar.engine.batches.dataset import DatasetBatches
from wellcar.engine.distributed.world import World
from wellcar.tasks.lm import loss, packing

CHUNK = 8
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "tied": {"tie_word_embeddings": True},
    "LoRA": {"lora": ["q_proj"]},
    "LoRA on the output layer": {"lora": ["lm_head"]},
    "a bias": {"kind": "phi"},
    "a transform before the output layer": {"kind": "bert", "is_decoder": True},
    "gemma2": {"kind": "gemma2", "final_logit_softcapping": 1.5},
    "recurrent_gemma": {"kind": "recurrent_gemma", "logits_soft_cap": 1.5, "num_hidden_layers": 3},
    "cohere": {"kind": "cohere", "logit_scale": 0.3},
    "granite": {"kind": "granite", "logits_scaling": 3.0},
    "falcon_h1": {"kind": "falcon_h1", "lm_head_multiplier": 0.4, **MAMBA},
    "minicpm3": {"kind": "minicpm3", "dim_model_base": 8, **LATENT},
    "mamba": {"kind": "mamba"},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_FEWEST_POSITIONS", CHUNK)
    monkeypatch.setattr(loss, "_FEWEST_LOGITS", 0)


class Logits(TorchDispatchMode):
    """Notes for how many positions each softmax over the vocabulary is taken."""

    def __init__(self):
        super().__init__()
        self.positions = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._log_softmax.default and args[0].shape[-1] == VOCABULARY:
            self.positions.append(len(args[0]))
        return func(*args, **(kwargs or {}))


def compare(model, batch, dtype=None, tolerance=1e-5):
    """Returns the positions in each chunk."""
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        expected = own_loss(model, batch)
    (expected * 64).backward()
    gradient = gradient_of(model)
    with Logits() as seen, torch.autocast("cpu", dtype, enabled=bool(dtype)):
        found = chunked_loss(model, batch)
    (found.value * 64).backward()
    assert found.value.item() == pytest.approx(expected.item(), rel=tolerance)
    assert (found.output.sum() / found.target.sum()).item() == pytest.approx(expected.item(), rel=tolerance)
    assert (gradient_of(model) - gradient).norm() < tolerance * gradient.norm()
    return seen.positions


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_those_of_the_models_own_logits(name):
    assert compare(decoder(**MODELS[name]), batch_of(17)) == [8, 8, 8, 2]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_in_half_precision(dtype, tolerance):
    assert max(compare(decoder(**MODELS["gemma2"]), batch_of(), dtype, tolerance)) == CHUNK


def test_with_checkpointed_activations_and_no_list_of_positions():
    model, batch = decoder().train(), batch_of()
    model.activation_checkpointing_enable({"use_reentrant": False})
    del batch["learned"]
    assert compare(model, batch) == [CHUNK] * 4


def forbid(logits):
    logits[..., :3] = -1e4
    return logits


@pytest.mark.parametrize(
    "change",
    [
        forbid,
        lambda logits: 2 * logits + torch.arange(VOCABULARY) / 9,
        lambda logits: logits * torch.arange(16)[:, None],
        lambda logits: logits.cumsum(1) / logits.shape[1],
        lambda logits: torch.cat([logits[:, :1], logits[:, :-1]], dim=1),
        lambda logits: torch.sigmoid(input=logits),
    ],
)
def test_a_model_that_does_something_else_to_its_logits_gets_them_whole(change):
    class Unusual(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = change(output.logits)
            return output

    assert compare(Unusual(decoder().config), batch_of()) == [32]


@pytest.mark.parametrize("listed", [True, False])
def test_a_batch_with_nothing_to_learn_gives_gradients_of_zero(listed):
    model, batch = decoder(), packing.collate([[~torch.arange(1, 20).numpy()]], 0, 19)
    found = chunked_loss(model, batch if listed else {**batch, "learned": None})
    found.value.backward()
    assert (found.count, gradient_of(model).abs().sum()) == (0, 0)


def test_it_compiles_once_and_the_model_still_gives_logits():
    model, batch, graphs = decoder(**MODELS["gemma2"]), batch_of(), []
    expected = own_loss(model, batch)
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    chunked_loss(model, batch)
    compiled = len(graphs)
    torch.testing.assert_close(chunked_loss(model, batch).value, expected)
    assert len(graphs) == compiled == 1
    torch.testing.assert_close(own_loss(model, batch), expected)


def test_it_runs_on_fake_tensors():
    batch = batch_of()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1))
        chunked_loss(model, {name: mode.from_tensor(tensor) for name, tensor in batch.items()}).value.backward()
    assert model.lm_head.weight.grad.shape == (VOCABULARY, 4096)


RANKS = """
    import json, os, types, torch
    from pretend import record
    from support.decoders import batch_of, chunked_loss, decoder, gradient_of, own_loss
    from wellcar.engine.batches.dataset import MicroBatch
    from wellcar.engine.device import autocast
    from wellcar.engine.distributed.parallel import Parallel
    from wellcar.engine.distributed.sharding import untied_tables
    from wellcar.engine.distributed.world import join_world
    from wellcar.settings.schema import Settings
    from wellcar.tasks.lm import loss

    loss._FEWEST_POSITIONS, loss._FEWEST_LOGITS = 8, 0
    # A built-in task's loss is not watched. The watcher would be blamed for transformers' own waits.
    chunked_loss.__module__ = loss.__name__
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    world, found = join_world(torch.device("cuda", rank)), {}
    for strategy, precision, options, widths in [
        ("ddp", "bf16", {"tie_word_embeddings": True}, (20, 6)),
        ("fsdp", "fp32", {"tie_word_embeddings": True}, (20, 6)),
        ("fsdp", "bf16", {}, (20, 6)),
        ("fsdp", "fp16", {"kind": "phi"}, (20, 12)),
        ("fsdp", "fp32", {"lora": ["q_proj"]}, (20, 12)),
        ("fsdp", "bf16", {"lora": ["lm_head"]}, (20, 12)),
    ]:
        batches, model = [batch_of(width) for width in widths], decoder(**options)
        sum(own_loss(model, batch) / 2 for batch in batches).backward()
        expected = gradient_of(model)
        task = types.SimpleNamespace(settings=Settings(strategy=strategy, precision=precision), loss=chunked_loss)
        parallel = Parallel(task, model, world, tables=untied_tables(model))
        parallel.train_with([torch.optim.SGD(model.parameters())])
        batch = {name: tensor.cuda() for name, tensor in batches[rank].items()}
        record.events.clear()
        with autocast(precision, world.device):
            value = parallel.loss(MicroBatch(batch, 2), training=True).value
        (value * 64).backward()
        waits = [event for event in record.events if event["kind"] == "wait" and "wellcar" in event["file"]]
        error = (gradient_of(model).cpu() / 64 - expected).norm() / expected.norm()
        found[f"{strategy} {precision} {options}"] = precision, error.item(), waits
    print(json.dumps(found))
"""


def test_ranks_with_different_numbers_of_chunks_get_the_right_gradients_and_never_wait(tmp_path):
    found = json.loads(run_ranks(RANKS, tmp_path, 2, USE_HUB_KERNELS="NO")[0].splitlines()[-1])
    for case, (precision, error, waits) in found.items():
        assert error < {"fp32": 1e-5, "fp16": 0.01, "bf16": 0.06}[precision], case
        assert waits == [], case


def test_memory_is_measured_with_every_token_learned(tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"prompt": "good " * 20, "completion": "bad"}])
    task = prepared("lm", tmp_path, {"train": data}, model=tiny_decoder(tmp_path / "base", "llama"))
    batches = DatasetBatches("train", task.datasets()["train"], task.collate, task.settings, World(torch.device("cpu")))
    real, measured = next(iter(batches)).micro_batches[0].batch, batches.micro_batch_of([0]).batch
    assert torch.equal(real["input_ids"], measured["input_ids"])
    assert len(real["learned"]) < len(measured["learned"]) == real["input_ids"].numel() - 1
