"""The conventions between a user's loaders, samplers, datasets and epochs, and the states that they keep."""

import os
import random
import signal

import datasets
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import wellcar
from support.jobs import assert_same_weights
from wellcar.engine.batches.loader import LoaderBatches
from wellcar.engine.distributed.world import World

SIZE = 10
LOADED = []


def sample(index):
    LOADED.append(index)
    return torch.tensor([index / SIZE]), torch.tensor([float(index)])


class Indexed(Dataset):
    def __init__(self, noise=0):
        self.noise = noise

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        features, target = sample(index)
        return features + self.noise * torch.rand(1) if self.noise else features, target


class Stream(IterableDataset):
    def __iter__(self):
        return map(sample, range(SIZE))


class Counting(IterableDataset):
    """It counts its own epochs, and at the end of one its state is the start of the next."""

    def __init__(self):
        self.epoch = self.done = 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(SIZE).tolist()
        while self.done < SIZE:
            self.done += 1
            yield sample(order[self.done - 1])
        self.epoch, self.done = self.epoch + 1, 0

    def state_dict(self):
        return {"at": np.array([self.epoch, self.done])}

    def load_state_dict(self, state):
        self.epoch, self.done = state["at"].tolist()


class NoPlace(Stream):
    def state_dict(self):
        return {"source": "here"}

    def load_state_dict(self, state):
        pass


class Drawing(Sampler):
    """Its state is its generator's, and holds no place."""

    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return iter(self.random.sample(range(SIZE), SIZE))

    def state_dict(self):
        return {"random": self.random.getstate()}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])


class Lazy(DataLoader):
    """As LitData's does, it starts with its first batch, and takes a state from after the last for the next epoch."""

    def __init__(self):
        super().__init__(Indexed(), 4, sampler=list(range(SIZE)))
        self.epoch = self.done = 0

    def __len__(self):
        return 3

    def __iter__(self):
        self.epoch, self.done = (self.epoch + 1, 0) if self.done == 3 else (self.epoch, self.done)
        self.sampler[:] = np.random.default_rng(self.epoch).permutation(SIZE).tolist()[4 * self.done :]
        for batch in super().__iter__():
            self.done += 1
            yield batch

    def state_dict(self):
        return {"at": (self.epoch, self.done)}

    def load_state_dict(self, state):
        self.epoch, self.done = state["at"]


def hugging_face(buffer=0):
    stream = datasets.Dataset.from_dict({"index": list(range(SIZE))}).to_iterable_dataset(2)
    stream = stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream
    return DataLoader(
        stream.map(lambda row: dict(zip("xy", sample(row["index"]), strict=True)), remove_columns="index"), 4
    )


SEEKS = {
    "stream": lambda: DataLoader(Counting(), 4),
    "stream of whole batches": lambda: DataLoader(Counting(), 5),
    "sampler": lambda: DataLoader(Indexed(0.1), 4, sampler=StatefulDistributedSampler(Indexed(), 1, 0)),
    "sampler without a place": lambda: DataLoader(Indexed(), 4, sampler=Drawing()),
    "torchdata": lambda: StatefulDataLoader(Indexed(0.1), 4, shuffle=True),
    "torchdata's stream": lambda: StatefulDataLoader(Counting(), 4),
    "hugging face": hugging_face,
}
OTHERS = {
    "lazy loader": Lazy,
    "no place": lambda: DataLoader(NoPlace(), 4),
    "shuffle buffer": lambda: hugging_face(4),
    "stream in a worker": lambda: DataLoader(Counting(), 4, num_workers=1),
    "sampler ahead of a worker": lambda: DataLoader(Indexed(), 4, sampler=Drawing(), num_workers=1),
    "torchdata's worker": lambda: StatefulDataLoader(Indexed(), 4, shuffle=True, num_workers=1),
    "torchdata's random worker": lambda: StatefulDataLoader(Indexed(0.1), 4, shuffle=True, num_workers=1),
    "torchdata's lasting worker": lambda: StatefulDataLoader(
        Indexed(), 4, True, num_workers=1, persistent_workers=True
    ),
}


class Stop(wellcar.Callback):
    def __init__(self, step):
        self.step = step

    def on_start(self, run):
        LOADED.clear()

    def on_step(self, run):
        if run.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def train(make, epochs, stop=None, validation=None, **settings):
    """Returns the weights, and the targets in the order in which they were trained on or scored."""
    torch.manual_seed(0)
    network, loss, seen = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.5), nn.Linear(4, 1)), nn.L1Loss(), []
    loss.register_forward_hook(lambda _, given, __: seen.extend(given[1].flatten().int().tolist()))
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    trainer = wellcar.Trainer(callbacks=[Stop(stop)], **settings)
    trainer.run(make(), network, optimizer, loss, epochs, "cpu", validation=validation)
    return dict(network.state_dict()), seen


@pytest.mark.parametrize("name", [*SEEKS, *OTHERS])
def test_a_resume_is_exact_and_seeks_where_it_can(name, tmp_path):
    make, saved = (SEEKS | OTHERS)[name], {"checkpoint_dir": str(tmp_path)}
    steps = 2 if "whole" in name else 3
    expected, _ = train(make, 4)
    # Inside an epoch, after its last batch, and then between two epochs.
    for step in (steps + 1, 2 * steps):
        with pytest.raises(SystemExit):
            train(make, 3, step, **saved)
    for epochs in (3, 4):
        weights, seen = train(make, epochs, **saved)
        assert len(seen) == SIZE
        assert name not in SEEKS or len(LOADED) == SIZE
    assert_same_weights(weights, expected)


def test_torchdatas_workers_seek_unless_they_have_drawn_random_numbers():
    def has_place(noise):
        loader = StatefulDataLoader(Indexed(noise), 4, num_workers=1)
        batches = LoaderBatches(loader, wellcar.Settings(), World(torch.device("cpu")))
        next(iter(batches))
        batches.position = 1
        return "place" in batches.state_dict()

    assert [has_place(0), has_place(0.1)] == [True, False]


def test_a_checkpoint_without_a_loaders_state_is_replayed(tmp_path, monkeypatch):
    make, whole = SEEKS["torchdata"], LoaderBatches.state_dict

    def as_released(batches):
        state = whole(batches)
        start = {name: state["epoch_start"][name] for name in ("global", "generators")}
        return {"epoch": state["epoch"], "position": state["position"], "epoch_start": start}

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(LoaderBatches, "state_dict", as_released)
        train(make, 3, 5, checkpoint_dir=str(tmp_path))
    assert_same_weights(train(make, 3, checkpoint_dir=str(tmp_path))[0], train(make, 3)[0])


class Shifted(Indexed):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return sample(index + 100 * self.epoch)


class Wrapper(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_wrapped_datasets_and_samplers_are_told_the_epoch(options):
    sampler = DistributedSampler(Indexed(), 1, 0)
    _, seen = train(lambda: DataLoader(ConcatDataset([Shifted()]), 4, sampler=Wrapper(sampler), **options), 2)
    expected = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += [index + 100 * epoch for index in sampler]
    assert seen == expected


def test_a_shuffled_validation_loader_has_one_order():
    validation = DataLoader(Indexed(), 4, shuffle=True, generator=torch.Generator())
    _, seen = train(lambda: [sample(0)], 2, validation=validation)
    assert seen[: SIZE + 1] == seen[SIZE + 1 :]


class Estimated(Stream):
    def __len__(self):
        return 4


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize(
    ("loader", "validation", "message", "samples"),
    [
        (DataLoader(Estimated(), 4), None, "len() is 1, but it gave 3 batches", 10),
        (DataLoader(Stream(), 4, num_workers=2), None, "each sample counts 2 times", 20),
        (DataLoader(Indexed(), 4, sampler=DistributedSampler(Indexed(), 2, 0)), None, "num_replicas=2", 5),
        (DataLoader(Indexed(), 4), DataLoader(Indexed(), 4, drop_last=True), "leaves out 2 of", 18),
    ],
)
def test_a_loader_that_loses_or_repeats_samples_is_warned_of_once(loader, validation, message, samples, capsys):
    assert len(train(lambda: loader, 2, validation=validation)[1]) == 2 * samples
    said = capsys.readouterr().err
    assert said.count(message) == said.count("Warning: ") == 1


def test_a_stream_that_has_become_shorter_than_its_checkpoint_is_warned_of(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(lambda: (sample(index) for index in range(5)), 1, 4, checkpoint_dir=str(tmp_path))
    train(lambda: (sample(index) for index in range(2)), 1, checkpoint_dir=str(tmp_path))
    assert "had given 4 batches before the checkpoint, and now gives 2" in capsys.readouterr().err
