"""Streams of numbered samples, as people write them, and a task that trains on them."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import wellcar


def rank_and_ranks():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Numbers:
    """Shuffled by epoch, with noise from each global generator. It splits itself by what `by` names."""

    def __init__(self, count=23, by=(), empty_rank=None):
        self.count, self.by, self.empty_rank = count, by, empty_rank
        self.epoch = 0
        self.reads = torch.zeros(8, dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        order = random.Random(self.epoch).sample(range(self.count), self.count)
        rank, ranks = rank_and_ranks()
        if self.empty_rank is not None:
            order = [] if rank == self.empty_rank else order
            rank, ranks = rank - (rank > self.empty_rank), ranks - 1
        if "rank" in self.by:
            # The last rank has much the most.
            order = order[rank * self.count // 5 : (rank + 1) * self.count // 5 if rank < ranks - 1 else None]
        if "worker" in self.by and (info := get_worker_info()):
            order = order[info.id :: info.num_workers]
        return order

    def sample(self, number):
        self.reads[info.id if (info := get_worker_info()) else 0] += 1
        return {"id": number, "noise": torch.rand(()) + random.random() + np.random.rand()}

    def __iter__(self):
        return map(self.sample, self.order())


class TorchNumbers(Numbers, IterableDataset):
    pass


class Stateful(TorchNumbers):
    """It keeps its position between passes, and sets it back at the end of one."""

    done = 0

    def __iter__(self):
        for number in self.order()[self.done :]:
            self.done += 1
            yield self.sample(number)
        self.done = 0

    def state_dict(self):
        return {"done": np.int64(self.done), "more": [np.arange(3), b"\xff", torch.ones(2)]}

    def load_state_dict(self, state):
        assert type(state["done"]) is np.int64 and state["more"][0].sum() == 3 and state["more"][1] == b"\xff"
        self.done = int(state["done"])


class Rows:
    """For a loader."""

    def __init__(self, count=23):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"id": index, "noise": torch.rand(())}


class Streamed(wellcar.Task):
    """Its metrics show which samples were scored."""

    class Settings(wellcar.Settings):
        by: str = "rank"
        empty_rank: int | None = None

    def datasets(self):
        by, empty = self.settings.by.split(","), self.settings.empty_rank
        return {"train": Stateful(41, by, empty), "validation": Numbers(13, by, empty)}

    def dataset(self, channel):
        return ({"id": int(line), "noise": torch.zeros(())} for line in channel.files()[0].read_text().split())

    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def loss(self, model, batch):
        numbers = batch.pop("id").float()
        output = model(torch.stack([numbers / 40, batch["noise"].float()], 1)).flatten()
        return wellcar.Loss((output - numbers / 20).square().mean(), output=output, target=numbers)

    def metrics(self):
        return {"count": lambda output, target: len(target), "sum": lambda output, target: target.sum()}

    def callbacks(self):
        return [KillOnce()]


class KillOnce(wellcar.Callback):
    """At the step that KILL_AT names, unless the file that KILLED names is there."""

    def on_step(self, run):
        if run.rank == 0 and str(run.step) == os.environ.get("KILL_AT") and not Path(os.environ["KILLED"]).exists():
            run.checkpointer.wait()
            Path(os.environ["KILLED"]).touch()
            os.kill(os.getpid(), signal.SIGKILL)
