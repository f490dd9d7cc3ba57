"""One of three ranks that use the library. Each check fails by an assertion."""

import contextlib
import io
import os
import signal
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

import wellcar
from support import losses
from support.losses import COUNTED, FEATURES, JOINED, TAGS
from wellcar.engine.batches import loader as loader_module
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.distributed.world import join_world
from wellcar.engine.step import Stepper

RANK = int(os.environ["RANK"])
OWN = slice(*[(0, 4), (4, 6), (6, 7)][RANK])
SHARES = [(features[OWN], tags[OWN]) for features, tags in zip(FEATURES.split(7), TAGS.split(7), strict=True)]


def train(loader, network, loss, lr=0.05, epochs=1, validation=None, metrics=(), **settings):
    """Returns the metrics, and what rank 0 said."""
    optimizer = torch.optim.SGD(losses.parameters(network, loss), lr)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer = wellcar.Trainer(**settings)
        found = trainer.run(loader, network, optimizer, loss, epochs, "cpu", validation=validation, metrics=metrics)
    return found, said.getvalue()


def rows(numbers):
    values = torch.tensor(list(numbers), dtype=torch.float32)[:, None]
    return TensorDataset(values / 10, values)


def line():
    torch.manual_seed(0)
    return nn.Linear(1, 1)


def losses_are_weighted_by_their_counts():
    for name, settings in [("weights and smoothing", {}), ("masked", {"micro_batch_size": 3}), ("summed", {})]:
        network, loss = losses.network(), COUNTED[name]()
        metrics, said = train(SHARES, network, loss, validation=SHARES, **settings)
        torch.testing.assert_close(list(network.parameters()), losses.after_whole_batches(COUNTED[name]))
        expected = loss(network(FEATURES), TAGS).item() / (14 if name == "summed" else 1)
        assert metrics["val_loss"] == pytest.approx(expected, rel=1e-5)
        assert "Warning" not in said


def a_loss_that_couples_samples_is_each_ranks_own_and_says_so():
    whole, split = losses.network(), losses.network()
    _, said = train(SHARES, whole, losses.dice)
    assert RANK or "depends on the number of ranks" in said
    train(SHARES, split, losses.dice, micro_batch_size=1)
    torch.testing.assert_close(split.state_dict(), whole.state_dict())
    _, said = train(SHARES, losses.network(), JOINED["two terms"]())
    assert RANK or "depends on the number of ranks" in said


def a_tasks_bare_loss_is_weighted_by_its_count():
    class Tagger(wellcar.Task):
        settings = wellcar.Settings()

        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]), batch[1])

    world, network = join_world(torch.device("cpu")), losses.network()
    optimizer = torch.optim.SGD(network.parameters(), 0.05)
    stepper = Stepper(Parallel(Tagger(), network, world), {"": optimizer}, Tagger.settings)
    for share in loader_module.LoaderBatches(SHARES, Tagger.settings, world):
        stepper.backward(share)
        stepper.update()
    torch.testing.assert_close(list(network.parameters()), losses.after_whole_batches(COUNTED["module"]))


def validation_counts_each_sample_once():
    def seen(output, target):
        return {"count": len(target), "distinct": len(target.unique())}

    for size, options, wrapped in [(7, {}, False), (8, {"drop_last": True}, True), (2, {"shuffle": False}, False)]:
        data, network = rows(range(size)), line()
        sampler = DistributedSampler(data, 3, RANK, **options)
        batching = {"batch_sampler": BatchSampler(sampler, 2, False)} if wrapped else {"sampler": sampler}
        loader = DataLoader(data, **batching)
        metrics, said = train(loader, network, nn.L1Loss(), lr=0, validation=loader, metrics=seen)
        assert metrics["val_count"] == metrics["val_distinct"] == size
        assert metrics["val_loss"] == pytest.approx(nn.L1Loss()(network(data.tensors[0]), data.tensors[1]).item())
        assert "Warning" not in said


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.data, self.done = rows(numbers), 0

    def __iter__(self):
        while self.done < len(self.data):
            self.done += 1
            yield self.data[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Stop(wellcar.Callback):
    def on_step(self, run):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)


def uneven_ranks_finish_together_and_resume():
    numbers = [range(0), range(9), range(9, 12)]
    expected = line()
    optimizer = torch.optim.SGD(expected.parameters(), 0.05)
    for start in [*range(0, 9, 2)] * 2:
        features, target = rows(number for own in numbers for number in own[start : start + 2]).tensors
        optimizer.zero_grad()
        nn.L1Loss()(expected(features), target).backward()
        optimizer.step()
    for make in (rows, Stream):
        loader, network = DataLoader(make(numbers[RANK]), 2), line()
        metrics, _ = train(loader, network, nn.L1Loss(), epochs=2, validation=loader, micro_batch_size=1)
        torch.testing.assert_close(network.state_dict(), expected.state_dict())
        features, target = rows(range(12)).tensors
        assert metrics["val_loss"] == pytest.approx(nn.L1Loss()(network(features), target).item())
    settings = {"epochs": 2, "micro_batch_size": 1, "checkpoint_dir": "checkpoints"}
    with pytest.raises(SystemExit):
        train(DataLoader(Stream(numbers[RANK]), 2), line(), nn.L1Loss(), callbacks=[Stop()], **settings)
    _, said = train(DataLoader(Stream(numbers[RANK]), 2), resumed := line(), nn.L1Loss(), **settings)
    assert RANK or "Resumed" in said
    torch.testing.assert_close(resumed.state_dict(), network.state_dict(), rtol=0, atol=0)


def equal_lengths_need_no_agreement_and_count_unequal_last_batches():
    world, loader = join_world(torch.device("cpu")), DataLoader(rows(range(10 * RANK, 10 * RANK + 4 + RANK)), 3)
    with mock.patch.object(loader_module, "in_step", side_effect=AssertionError):
        assert [share.samples for share in loader_module.LoaderBatches(loader, wellcar.Settings(), world)] == [9, 6]


def data_that_is_not_shared_out_is_warned_of():
    data = rows(range(6))
    for loader, message in [
        (DataLoader(data, 2, shuffle=True, generator=torch.Generator().manual_seed(RANK)), "counts 3 times"),
        (DataLoader(Stream(range(6)), 2), "counts 3 times"),
        (DataLoader(data, 2, sampler=DistributedSampler(data, 3, RANK, seed=RANK)), "another seed"),
    ]:
        _, said = train(loader, line(), nn.L1Loss())
        assert RANK or said.count(message) == 1


if __name__ == "__main__":
    losses_are_weighted_by_their_counts()
    a_loss_that_couples_samples_is_each_ranks_own_and_says_so()
    a_tasks_bare_loss_is_weighted_by_its_count()
    validation_counts_each_sample_once()
    uneven_ranks_finish_together_and_resume()
    equal_lengths_need_no_agreement_and_count_unequal_last_batches()
    data_that_is_not_shared_out_is_warned_of()
    torch.distributed.destroy_process_group()
