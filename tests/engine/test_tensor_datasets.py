"""A batch that one index operation makes must be the batch that torch would have joined from its samples."""

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import wellcar
from wellcar.engine.batches.dataset import DatasetBatches
from wellcar.engine.batches.loader import LoaderBatches
from wellcar.engine.distributed.world import World

CPU = World(torch.device("cpu"))
IMAGES = torch.arange(10 * 5 * 4 * 3.0).view(10, 5, 4, 3).permute(0, 3, 1, 2)
GREY = torch.arange(10 * 5 * 4.0).view(10, 5, 4, 1).permute(0, 3, 1, 2)
COLUMNS = torch.arange(30.0).view(3, 10).T
TENSORS = TensorDataset(IMAGES, torch.arange(10), GREY, COLUMNS, COLUMNS[:, :2], torch.arange(10) > 4)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * part for part in super().__getitem__(index))


class Backwards(Subset):
    def __getitems__(self, indices):
        return super().__getitems__(indices[::-1])


PLAIN = {
    "whole": TENSORS,
    "subset": Subset(TENSORS, [9, 0, 3, 3, -2]),
    "nested": Subset(Subset(TENSORS, [8, 6, 4, 2, 1, 0]), range(1, 6)),
}
OWN = {
    "subclass": Doubled(*TENSORS.tensors),
    "subset of one": Subset(Doubled(*TENSORS.tensors), [4, 1, 7]),
    "own subset": Backwards(TENSORS, [4, 1, 7]),
    "indices that add an axis": Subset(TensorDataset(torch.arange(10)), (torch.arange(10) > 4).nonzero()),
    "video": TensorDataset(torch.arange(10 * 2 * 5 * 4 * 3.0).view(10, 2, 5, 4, 3).permute(0, 1, 4, 2, 3)),
    "nested tensor": TensorDataset(torch.nested.nested_tensor(list(COLUMNS), layout=torch.jagged)),
}


def described(batches):
    return [(type(batch), [(part.dtype, part.stride(), part.tolist()) for part in batch]) for batch in batches]


def of_a_task(dataset, task=wellcar.Task):
    batches = DatasetBatches("val", dataset, task.__new__(task).collate, wellcar.Settings(batch_size=4), CPU)
    return [share.micro_batches[0].batch for share in batches]


@pytest.mark.parametrize("name", PLAIN | OWN)
def test_a_task_gets_the_batches_of_a_plain_loader(name):
    dataset = (PLAIN | OWN)[name]
    assert described(of_a_task(dataset)) == described(DataLoader(dataset, 4))


@pytest.mark.parametrize("name", PLAIN)
def test_no_sample_is_loaded_alone(name, monkeypatch):
    monkeypatch.delattr(TensorDataset, "__getitem__")
    assert sum(len(batch[0]) for batch in of_a_task(PLAIN[name])) == len(PLAIN[name])


def test_a_task_s_own_collate_gets_the_samples():
    class Own(wellcar.Task):
        def collate(self, samples):
            return default_collate(samples[:1])

    assert [batch[1].tolist() for batch in of_a_task(TENSORS, Own)] == [[0], [4], [8]]


@pytest.mark.parametrize("split", [False, True])
def test_the_library_gives_images_in_the_layout_that_view_needs(split):
    dataset = TensorDataset(IMAGES, torch.arange(10))
    loader = DataLoader(Subset(dataset, [7, 2, 5, 0, 1]) if split else dataset, 4)
    batches = [share.micro_batches[0].batch for share in LoaderBatches(loader, wellcar.Settings(), CPU)]
    assert described(batches) == described(loader)
