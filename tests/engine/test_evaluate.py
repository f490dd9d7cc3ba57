"""Scoring leaves the model as it found it, and gives the same whether batches are collected singly or together."""

import math

import pytest
import torch
from torch import nn

import wellcar
from support.tagger import Tagger
from wellcar.engine import evaluate as scoring


class Switching(nn.Linear):
    """As a model that swaps its kernels, or merges an adapter, in `train()`."""

    trains = True

    def train(self, mode=True):
        self.trains = mode
        return super().train(mode)


def test_modes_go_back_through_train_and_a_frozen_part_stays_frozen():
    network, seen = nn.Sequential(Switching(1, 1), Switching(1, 1)), set()
    network[1].eval()
    network.register_forward_hook(lambda module, *_: seen.add((module.training, *(one.trains for one in module))))
    batches = [(torch.ones(2, 1, dtype=torch.long), torch.ones(2, 1))]
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    wellcar.Trainer().run(batches, network, optimizer, nn.MSELoss(), 2, validation=batches)
    assert seen == {(True, True, False), (False, False, False)}


def test_quick_batches_are_collected_together_to_the_same_scores(train, monkeypatch):
    collect, found = scoring._collect, {}
    for seconds in (0, math.inf):
        counts = []
        monkeypatch.setattr(scoring, "_QUICK_SECONDS", seconds)
        monkeypatch.setattr(
            scoring, "_collect", lambda some, *rest, to=counts: (to.append(len(some)), collect(some, *rest))
        )
        metrics = train(epochs=1, batch_size=1).metrics
        found[tuple(filter(None, counts))] = {name: value for name, value in metrics.items() if name.startswith("val_")}
    assert found[(1,) * 19] == found[1, 16, 2]


def test_a_torchmetrics_object_never_waits_for_other_ranks(train, monkeypatch):
    from torchmetrics import MeanSquaredError

    monkeypatch.setattr("torchmetrics.metric.jit_distributed_available", lambda: True)
    monkeypatch.setattr("torchmetrics.metric.gather_all_tensors", lambda *_, **__: pytest.fail("It would hang here."))

    class Scored(Tagger):
        def loss(self, model, batch):
            return super().loss(model, batch)._replace(output=torch.ones(1), target=torch.zeros(1))

        def metrics(self):
            return {"own": MeanSquaredError(), "nested": MeanSquaredError() * 2}

    found = train(Scored, epochs=1).metrics
    assert (found["val_own"], found["val_nested"]) == (1, 2)
