"""Batches of other shapes than (features, target): where their parts go, how many samples they hold, and their cuts."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import wellcar
from support.jobs import assert_same_weights
from wellcar.engine.batches.rows import count_samples

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
Y, MASK, W = X.flip(1), X > 0, X[:, :1].abs()
MSE = nn.MSELoss()


def linear():
    return nn.Linear(4, 4)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x.masked_fill(mask, 0))


class TakesDict(Masked):
    def forward(self, batch):
        return super().forward(batch["x"], batch["mask"])


class OwnLoss(Masked):
    def forward(self, x, labels):
        return {"loss": MSE(output := super().forward(x), labels), "logits": output}


class TakesDictNamedAsItsKey(Masked):
    def forward(self, x, scale=1.0):
        return super().forward(x["x"]) * scale


def weighted(output, y, weight):
    return ((output - y).square() * weight).mean()


def train(batches, network, loss, lr=0.1, validation=None, metrics=(), **settings):
    optimizer = torch.optim.SGD(network.parameters(), lr)
    trainer = wellcar.Trainer(**settings)
    return trainer.run(batches, network, optimizer, loss, 1, "cpu", validation=validation, metrics=metrics)


ROUTES = {
    "tensor": (X, linear, MSE, lambda net: MSE(net(X), X)),
    "tuple of one": ([X], linear, MSE, lambda net: MSE(net(X), X)),
    "no target": ((X,), linear, lambda out: out.square().mean(), lambda net: net(X).square().mean()),
    "mask": ((X, MASK, Y), Masked, MSE, lambda net: MSE(net(X, MASK), Y)),
    "weight": ((X, Y, W), Masked, weighted, lambda net: weighted(net(X), Y, W)),
    "both": ((X, MASK, Y, W), Masked, weighted, lambda net: weighted(net(X, MASK), Y, W)),
    "keywords": ({"mask": MASK, "x": X, "labels": Y}, Masked, F.mse_loss, lambda net: MSE(net(X, MASK), Y)),
    "the key left over": ({"x": X, "depth": Y}, Masked, MSE, lambda net: MSE(net(X), Y)),
    "the loss's keywords": ({"x": X, "weight": W, "y": Y}, Masked, weighted, lambda net: weighted(net(X), Y, W)),
    "keywords and target": (({"x": X, "mask": MASK}, Y), Masked, MSE, lambda net: MSE(net(X, MASK), Y)),
    "one entry": ({"image": X, "label": Y}, linear, MSE, lambda net: MSE(net(X), Y)),
    "one argument": (
        {"x": X, "mask": MASK, "y": Y},
        TakesDict,
        lambda out, batch: MSE(out, batch["y"]),
        lambda net: MSE(net({"x": X, "mask": MASK}), Y),
    ),
    "one argument and target": (
        ({"x": X, "mask": MASK}, Y),
        TakesDict,
        MSE,
        lambda net: MSE(net({"x": X, "mask": MASK}), Y),
    ),
    "one argument that is named as its key": (
        ({"x": X}, Y),
        TakesDictNamedAsItsKey,
        MSE,
        lambda net: MSE(net({"x": X}), Y),
    ),
    "an option of the loss": ((X,), linear, lambda out, by=2: out.mean() * by, lambda net: net(X).mean() * 2),
    "a key for both": (
        {"x": X, "mask": MASK, "labels": Y},
        Masked,
        lambda out, target, mask=None: weighted(out, target, 1 if mask is None else mask),
        lambda net: weighted(net(X, MASK), Y, MASK),
    ),
    "an object beside the target": (
        (X, {"y": Y, "source": SimpleNamespace(name="a")}),
        linear,
        lambda out, target: MSE(out, target["y"]),
        lambda net: MSE(net(X), Y),
    ),
    "own loss": ({"x": X, "labels": Y}, OwnLoss, None, lambda net: net(X, Y)["loss"]),
    "own loss by position": ((X, Y), OwnLoss, None, lambda net: net(X, Y)["loss"]),
}


@pytest.mark.parametrize("name", ROUTES)
def test_a_batch_trains_as_in_a_plain_loop_whole_or_split(name, capsys):
    batch, build, loss, plain = ROUTES[name]
    expected = build()
    whole, split = copy.deepcopy(expected), copy.deepcopy(expected)
    plain(expected).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    train([batch], whole, loss)
    train([batch], split, loss, micro_batch_size=4)
    assert_same_weights(dict(whole.state_dict()), dict(expected.state_dict()))
    torch.testing.assert_close(split.state_dict(), expected.state_dict())
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("batch", "build", "loss", "message"),
    [
        ((X, Y, W), Masked, lambda out, y, weight=1: 0, "could take 1 or 2"),
        ((X, Y, W), linear, F.mse_loss, "do not add up"),
        ({"x": X, "depth": Y, "edges": Y}, Masked, MSE, "any of 'depth', 'edges'"),
        ({"x": X}, OwnLoss, None, "needs 'labels'"),
        (X, linear, None, "must return its loss"),
        ((X, Y), linear, None, "Pass a loss_func"),
        ((X, Y), linear, 3, "must be a function"),
    ],
)
def test_a_batch_that_does_not_fit_the_signatures_is_refused(batch, build, loss, message):
    with pytest.raises(wellcar.UserError, match=message):
        train([batch], build(), loss)


def test_a_key_that_nothing_takes_is_named(capsys):
    train([{"x": X, "maks": MASK, "y": Y}] * 2, Masked(), MSE)
    assert capsys.readouterr().err.count("takes 'maks'") == 1


def test_an_optional_parameter_that_is_given_an_item_is_named(capsys):
    train([(X, MASK, Y)], Masked(), MSE)
    assert "first 2 of a batch's 3 items, also as 'mask'" in capsys.readouterr().err


def test_a_network_that_fails_on_a_whole_dict_is_told_its_keys(capsys):
    with pytest.raises(TypeError):
        train([{"image": X, "mask": Y}], linear(), MSE)
    assert "names none of a batch's keys, 'image', 'mask'" in capsys.readouterr().err


def test_metrics_are_given_the_labels_wherever_the_loss_takes_them():
    batches, metrics = [{"x": X, "weight": W, "y": Y}], {"target": lambda output, target: target.mean()}
    found = train(batches, Masked(), lambda out, weight, y: weighted(out, y, weight), 0, batches, metrics)
    assert found["val_target"] == pytest.approx(Y.mean().item())


def test_a_list_that_could_be_either_is_cut_as_fields_with_one_warning(capsys):
    class Adds(nn.Linear):
        def forward(self, pair):
            return super().forward(pair[0] + pair[1])

    network = Adds(4, 4)
    loss = train([((X[:2], X[2:4]), Y[:2])] * 2, network, MSE, lr=0, micro_batch_size=1)["loss"]
    assert loss == pytest.approx(MSE(network((X[:2], X[2:4])), Y[:2]).item())
    assert capsys.readouterr().err.count("is split as 2 fields") == 1


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), lambda out, labels: F.cross_entropy(out.logits, labels)])
def test_a_hugging_face_classifier_trains_and_is_scored(loss):
    def accuracy(output, target):
        return (getattr(output, "logits", output).argmax(1) == target).float().mean()

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1
    )
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0
    model = transformers.BertForSequenceClassification(config)
    data = {"input_ids": (X.abs() * 3).long(), "attention_mask": (X > -1).long(), "labels": MASK[:, 0].long()}
    expected, batch = copy.deepcopy(model), transformers.BatchEncoding(data)
    expected(**batch).loss.backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    metrics = train([batch], model, loss, validation=[batch, batch], metrics=accuracy)
    assert_same_weights(dict(model.state_dict()), dict(expected.state_dict()))
    assert metrics["val_accuracy"] == pytest.approx(accuracy(expected.eval()(**batch), data["labels"]).item())


SEQUENCES = [torch.full((length, 4), float(length)) for length in (7, 2, 5, 3, 4)]
COLLATES = {
    "flat targets": lambda part: (pad_sequence(part, True), torch.cat(part)[:, 0]),
    "targets and lengths": lambda part: (pad_sequence(part, True), (torch.cat(part), torch.ones(len(part)))),
    "dicts": lambda part: (part, [{"boxes": one} for one in part]),
    "time first": lambda part: (pad_sequence(part), torch.ones(len(part))),
    "short CTC": lambda part: (pad_sequence(part)[:3], torch.cat(part), torch.ones(len(part)), torch.ones(len(part))),
    "packed": lambda part: (pack_sequence(part, enforce_sorted=False), torch.cat(part)),
    "graphs": lambda part: (SimpleNamespace(x=torch.cat(part), num_graphs=len(part)), torch.cat(part)),
    "text": lambda part: (["word"] * len(part), ["other"] * len(part)),
}


@pytest.mark.parametrize("name", COLLATES)
def test_a_batchs_samples_are_counted_without_the_loaders_help(name):
    assert [count_samples(COLLATES[name](SEQUENCES[:size])) for size in (1, 2, 5)] == [1, 2, 5]


class Constant(nn.Linear):
    def forward(self, features):
        return self.bias


@pytest.mark.parametrize(
    ("collate", "sizes"),
    [
        (lambda part: (pad_sequence(part), pad_sequence(part)), (4, 1)),
        (lambda part: (torch.cat(part), torch.cat(part).repeat(2, 1)), (4, 1)),
        (lambda part: (pad_sequence(part[:3], True)[:, 0, :1], torch.ones(len(part[:3]))), (3, 1)),
    ],
    ids=["all time first", "all flat", "some dropped"],
)
def test_batches_are_weighted_by_the_samples_that_the_loader_gave_them(collate, sizes):
    values = iter([1.0, 11.0] * 2)
    loader = DataLoader([one[:, :3] for one in SEQUENCES], 4, collate_fn=collate)
    metrics = train(loader, Constant(1, 1), lambda out, _: out[0] * 0 + next(values), validation=loader)
    assert [metrics["loss"], metrics["val_loss"]] == pytest.approx([(sizes[0] + 11) / sum(sizes)] * 2)


def test_lists_are_cut_by_sample_even_when_they_look_like_fields():
    seen = []

    class Detector(nn.Linear):
        def forward(self, images):
            return super().forward(torch.stack(images).mean((1, 2)))

    def loss(output, target):
        seen.append((len(output), [one["name"] for one in target]))
        return wellcar.Loss(output.mean(), len(output))

    samples = [(torch.ones(3, 2, 4), {"boxes": torch.ones(3, 4), "name": name}) for name in "abcdef"]
    train(
        DataLoader(samples, 3, collate_fn=lambda part: tuple(zip(*part, strict=True))),
        Detector(4, 1),
        loss,
        micro_batch_size=2,
    )
    assert seen[-4:] == [(2, ["a", "b"]), (1, ["c"]), (2, ["d", "e"]), (1, ["f"])]


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (COLLATES["flat targets"], r"batch\[1\] has shape \[17\], and not a row for each of 4"),
        (COLLATES["packed"], r"batch\[0\] is a PackedSequence"),
        (COLLATES["graphs"], "is a SimpleNamespace"),
        (lambda part: (pad_sequence(part)[:4], pad_sequence(part)[:4]), r"batch\[0\] has shape \[4, 2, 4\]"),
    ],
    ids=["flat", "packed", "graphs", "as many steps as samples"],
)
def test_what_has_no_row_for_each_sample_is_not_cut(collate, message):

    with pytest.raises(wellcar.UserError, match=message):
        train(DataLoader(SEQUENCES[:4], 4, collate_fn=collate), linear(), MSE, micro_batch_size=2)


def test_a_packed_sequence_reaches_the_network():
    class Last(nn.GRU):
        def forward(self, packed):
            return super().forward(packed)[1][0]

    batch = pack_sequence([one.double() for one in SEQUENCES], enforce_sorted=False), X[:5]
    network = Last(4, 4)
    assert train([batch], network, MSE, lr=0)["loss"] == pytest.approx(MSE(network(batch[0].float()), X[:5]).item())
