"""One rank, which loads each job of a file shard by shard. Rank 0 saves the gathered weights and the logits."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

from wellcar.engine.distributed.filling import fill
from wellcar.engine.distributed.gathering import whole_weights
from wellcar.engine.distributed.parallel import Parallel
from wellcar.engine.distributed.sharding import untied_tables
from wellcar.engine.distributed.world import join_world
from wellcar.engine.task import Task, build_task
from wellcar.tasks.catalogue import task_class
from wellcar.worker.weights import model_and_values

IDS = torch.tensor([[5, 6, 7, 8, 9, 10]])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 8, padding_idx=0)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 2)
        self.head, self.gate = nn.Linear(8, 11), nn.Linear(8, 1)
        self.head.weight = self.table.weight
        nn.init.constant_(self.gate.bias, 3)
        self.register_buffer("positions", torch.arange(6.0).sin()[:, None], persistent=False)

    def forward(self, ids):
        hidden = self.body(self.table(ids) + self.positions)
        return self.head(hidden) * self.gate(hidden)


class Own(Task):
    """`model` is the file of all but the gate."""

    def model(self):
        return Network()

    def wellcar_weights(self):
        return self.settings.model and {"": self.settings.model, "gate": None}

    def dataset(self, channel):
        return [torch.arange(start, start + 6) for start in range(5)]

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())

    def export(self, model, folder):
        assert model.head.weight is model.table.weight
        torch.save(model(IDS), folder / "logits.pt")


def task_of(values, scratch):
    kind = Own if values["task"] == "own" else task_class(values["task"])
    scratch.mkdir(parents=True, exist_ok=True)
    return build_task(kind, kind.Settings(**values), {}, scratch, {"classes": ["a", "b", "c"]})


def logits(model):
    output = model.eval()(IDS)
    return getattr(output, "logits", output).detach()


def main(folder, rendezvous):
    world = join_world(torch.device("cpu"), rendezvous)
    for name, values in json.loads((folder / "jobs.json").read_text()).items():
        task, seen = task_of({**values, "strategy": "fsdp"}, folder / "scratch" / name), {}
        with world.first_on_each_host():
            model, weights = model_and_values(task, sharded=True)
        seen["on_meta"] = all(parameter.is_meta for parameter in model.parameters())
        parallel = Parallel(task, model, world, tables=untied_tables(model))
        if weights is not None:
            fill(model, weights, world.device)
        task.loss = lambda model, _, seen=seen: seen.setdefault("logits", logits(model)).sum()
        with torch.no_grad():
            parallel._objective(None, 1, False)
        seen |= {"weights": whole_weights(parallel), "inputs": repr(getattr(task, "_inputs", None))}
        if world.is_main:
            torch.save(seen, folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
