"""However a batch is split, the gradient and the reported losses are those of the whole."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import wellcar
from support import losses
from support.jobs import assert_same_weights
from support.losses import COUNTED, FEATURES, JOINED, TAGS
from wellcar.engine.evaluate import evaluate_dataset

LOADER = DataLoader(TensorDataset(FEATURES, TAGS), 7)


def train(model, loss, loader=LOADER, epochs=1, lr=0.05, **settings):
    optimizer = torch.optim.SGD(losses.parameters(model, loss), lr)
    return wellcar.Trainer(**settings).run(loader, model, optimizer, loss, epochs, "cpu", validation=loader)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", [*COUNTED, *JOINED])
def test_micro_batches_change_neither_the_update_nor_the_losses(name, size, capsys):
    make = (COUNTED | JOINED)[name]
    model, loss = losses.network(), make()
    split = train(model, loss, micro_batch_size=size)
    said = capsys.readouterr().err
    torch.testing.assert_close(losses.parameters(model, loss), losses.after_whole_batches(make))
    whole = train(losses.network(), make())
    assert [split["loss"], split["val_loss"]] == pytest.approx([whole["loss"], whole["val_loss"]], rel=1e-5)
    assert ("second forward pass" in said) == (name in JOINED)
    assert "Warning" not in said


@pytest.mark.parametrize("name", ["module", "weights and smoothing", "masked", "selected"])
def test_an_epochs_loss_is_that_of_all_its_samples_at_once(name):
    model, loss = losses.network(), COUNTED[name]()
    metrics = train(model, loss, lr=0)
    assert [metrics["loss"], metrics["val_loss"]] == pytest.approx([loss(model(FEATURES), TAGS).item()] * 2)


def noisy():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(4, 5, 1), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Conv1d(5, 3, 1))


def test_the_second_pass_has_the_first_ones_dropout_and_counts_once_in_batch_norm():
    expected = noisy()
    optimizer = torch.optim.SGD(expected.parameters(), 0.05)
    for features, tags in LOADER:
        optimizer.zero_grad()
        losses.dice(torch.cat([expected(part) for part in features.split(3)]), tags).backward()
        optimizer.step()
    train(model := noisy(), losses.dice, micro_batch_size=3)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_job_that_joins_outputs_resumes_exactly(tmp_path):
    train(expected := noisy(), losses.Tempered(), epochs=2, micro_batch_size=3)
    train(noisy(), losses.Tempered(), epochs=2, max_steps=1, micro_batch_size=3, checkpoint_dir=str(tmp_path))
    train(resumed := noisy(), losses.Tempered(), epochs=2, micro_batch_size=3, checkpoint_dir=str(tmp_path))
    assert_same_weights(dict(resumed.state_dict()), dict(expected.state_dict()))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hugging_face_models_own_loss_is_weighted_by_its_labels(compiled):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=3, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config)
    expected, batch = copy.deepcopy(model), {"input_ids": TAGS[7:].clamp(min=0), "labels": TAGS[7:]}
    value = expected(**batch).loss
    value.backward()
    torch.optim.SGD(expected.parameters(), 0.05).step()
    network = torch.compile(model, backend="eager") if compiled else model
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    metrics = wellcar.Trainer(micro_batch_size=4).run([transformers.BatchEncoding(batch)], network, optimizer, None, 1)
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict())
    assert metrics["loss"] == pytest.approx(value.item(), rel=1e-5)


class OwnLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layers, self.loss = losses.network(), loss

    def forward(self, features, tags):
        return self.loss(self.layers(features), tags)


@pytest.mark.parametrize("name", ["two terms", "contrastive", "dice"])
def test_a_networks_own_loss_that_cannot_be_split_is_refused(name):
    with pytest.raises(wellcar.UserError, match=r"would change the result.*computes it itself.*wellcar.Loss"):
        train(OwnLoss(JOINED[name]()), None, micro_batch_size=3)


def test_a_further_mean_that_the_network_returns_is_split_as_before():
    class Penalised(nn.Conv1d):
        def forward(self, features):
            return (output := super().forward(features)), output.square().mean()

    def loss(output, tags):
        return output[0].abs().mean() + output[1]

    split, whole = Penalised(4, 3, 1), Penalised(4, 3, 1)
    whole.load_state_dict(split.state_dict())
    train(split, loss, micro_batch_size=3)
    train(whole, loss)
    torch.testing.assert_close(split.state_dict(), whole.state_dict())


class Unusual(nn.Conv1d):
    def __init__(self, finish):
        super().__init__(4, 3, 1)
        self.finish = finish

    def forward(self, features):
        features = features.detach().requires_grad_()
        output = super().forward(features)
        self.penalty = output.square().mean()
        return self.finish(self, features, output)


def by_numel(output):
    """A mean that is not recognised as one, and so is a reason to join outputs."""
    return output.abs().sum() / output.numel()


UNUSUAL = {
    "a tensor left behind": (lambda net, x, out: out, lambda net, out, tags: by_numel(out) + net.penalty),
    "a tensor left behind, and used late": (
        lambda net, x, out: out,
        lambda net, out, tags: by_numel(out) + (net.penalty if net.training else 0),
    ),
    "a number only in training": (
        lambda net, x, out: (out, net.penalty if net.training else torch.zeros(())),
        lambda net, out, tags: by_numel(out[0]) + out[1],
    ),
    "as many channels as samples, first": (
        lambda net, x, out: out.transpose(0, 1),
        lambda net, out, tags: by_numel(out.reshape(3, -1) - tags.flatten()),
    ),
    "a gradient in forward": (
        lambda net, x, out: torch.autograd.grad(out.tanh().sum(), x, create_graph=True)[0],
        lambda net, out, tags: by_numel(out),
    ),
    "vmap": (
        lambda net, x, out: out,
        lambda net, out, tags: torch.vmap(F.cross_entropy)(out[..., 0], tags[:, 0]).mean(),
    ),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_mean_over_samples_is_split_exactly_whatever_the_network_does(name):
    finish, loss = UNUSUAL[name]
    split, expected, batch = Unusual(finish), Unusual(finish), (FEATURES[:6], TAGS[:6])
    expected.load_state_dict(split.state_dict())
    loss(expected, expected(batch[0]), batch[1]).backward()
    torch.optim.SGD(expected.parameters(), 0.05).step()
    optimizer = torch.optim.SGD(split.parameters(), 0.05)
    wellcar.Trainer(micro_batch_size=3).run([batch], split, optimizer, lambda out, y: loss(split, out, y), 1, "cpu")
    torch.testing.assert_close(split.state_dict(), expected.state_dict())


def test_a_loss_that_neither_splits_nor_joins_is_refused():
    model = Unusual(lambda net, x, out: out)
    with pytest.raises(wellcar.UserError, match=r"would change the result.*left behind"):
        train(model, lambda out, tags: losses.dice(out, tags) + model.penalty, micro_batch_size=3)


@pytest.mark.parametrize("ignores", [False, True])
def test_targets_that_a_networks_own_mixed_loss_ignores_later_get_a_warning(ignores, capsys):
    model = OwnLoss(lambda out, tags: F.cross_entropy(out[..., 1], tags[:, 1]) + out.square().mean())
    loader = DataLoader(TensorDataset(FEATURES, TAGS if ignores else TAGS.clamp(min=0)), 7)
    wellcar.Trainer(micro_batch_size=4).run(loader, model, torch.optim.SGD(model.parameters(), 0), None, 1, "cpu")
    assert capsys.readouterr().err.count("weighted by their samples") == ignores


class Tagger(wellcar.Task):
    def __init__(self, loss, **settings):
        self.function, self.settings = loss, wellcar.Settings(batch_size=7, **settings)

    def loss(self, model, batch):
        return self.function(model(batch[0]), batch[1])


@pytest.mark.parametrize("name", ["weights and smoothing", "masked", "two terms"])
def test_a_tasks_bare_loss_gets_its_count_or_a_warning(name, capsys):
    model, loss = losses.network(), (COUNTED | JOINED)[name]()
    scores = evaluate_dataset(Tagger(loss, micro_batch_size=3), model, LOADER.dataset, torch.device("cpu"), "val")
    if name in COUNTED:
        assert scores["val_loss"] == pytest.approx(loss(model(FEATURES), TAGS).item())
    assert capsys.readouterr().err.count("wellcar.Loss(value, count=") == (name in JOINED)
