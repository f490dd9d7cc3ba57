"""Tasks with a step of their own, on data that they make. They draw no random numbers, so ranks can be compared."""

from pathlib import Path

import torch
from torch import nn

import wellcar
from wellcar.engine.checkpoint.checkpoints import Checkpoints
from wellcar.engine.distributed.world import World
from wellcar.engine.session import RunIO
from wellcar.engine.task import build_task
from wellcar.journal.writer import Journal
from wellcar.storage.store import FolderStore
from wellcar.worker.assembly import assemble

CPU = World(torch.device("cpu"))


def open_run(kind, folder=None, world=CPU, callbacks=(), **settings):
    """With `folder`, it keeps a journal and checkpoints there, and resumes."""
    task = build_task(kind, kind.Settings(**{"log_every": 1, **settings}), {}, folder or Path())
    task.callbacks = lambda: list(callbacks)
    if folder is None:
        return assemble(task, world, RunIO(), None)
    folder.mkdir(exist_ok=True)
    checkpoints = Checkpoints(FolderStore(str(folder)), 2)
    journal = Journal(folder / "journal.jsonl") if world.is_main else None
    return assemble(task, world, RunIO(journal, checkpoints), checkpoints.newest(world=world))


def trained(*arguments, **settings):
    """The model's weights on this rank, and the last epoch's metrics but the timings."""
    session = open_run(*arguments, **settings)
    metrics = session.run(lambda result: None).metrics
    own = session.state.model.state_dict().items()
    weights = {name: (one.full_tensor() if hasattr(one, "full_tensor") else one).cpu() for name, one in own}
    return weights, {name: value for name, value in metrics.items() if "sec" not in name and "memory" not in name}


class Rows(wellcar.Task):
    """An epoch is three batches. The last has one sample, which leaves other ranks a filler."""

    class Settings(wellcar.Settings):
        batch_size: int = 7
        epochs: int = 2
        lr: float = 0.05

    def model(self):
        return nn.ModuleDict({"a": nn.Sequential(nn.Linear(3, 4), nn.Tanh()), "b": nn.Linear(4, 1)})

    def datasets(self):
        x = torch.randn(15, 3, generator=torch.Generator().manual_seed(0))
        return {"train": wellcar.Arrays({"x": x, "y": x.sum(1, keepdim=True).sin()})}

    def errors(self, model, batch):
        return (model["b"](model["a"](batch["x"])) - batch["y"]).square()


class Default(Rows):
    def loss(self, model, batch):
        return self.errors(model, batch).mean()


class Two(Rows):
    """`b` is stepped twice for each step of `a`."""

    def optimizer(self, model):
        lr = self.settings.lr
        return {
            "a": torch.optim.Adam(model["a"].parameters(), lr),
            "b": torch.optim.SGD(model["b"].parameters(), lr / 2),
        }

    def backward(self, run, loss):
        loss.backward()

    def train_step(self, run, batch):
        losses = {}
        for name in "bba":
            losses[f"{name}_loss"] = loss = self.errors(run.model, batch).mean()
            run.optimizers[name].zero_grad()
            self.backward(run, loss)
            self.before_step(run.model[name])
            run.optimizers[name].step()
        return losses

    def before_step(self, part):
        pass


class Scaled(Two):
    def backward(self, run, loss):
        run.backward(loss)


class Clipping(Scaled):
    def before_step(self, part):
        nn.utils.clip_grad_norm_(part.parameters(), 0.1)


class Accumulating(Rows):
    """It steps after every other batch, and only then reports `late`."""

    def train_step(self, run, batch):
        run.backward(loss := self.errors(run.model, batch).mean())
        if run.step % 2 == 0:
            return loss
        run.optimizer.step()
        run.optimizer.zero_grad()
        return {"loss": loss, "late": run.step}


class Lbfgs(Default):
    def optimizer(self, model):
        return torch.optim.LBFGS(model.parameters(), max_iter=2, history_size=3, line_search_fn="strong_wolfe")


class OwnLbfgs(Lbfgs):
    def train_step(self, run, batch):
        def closure():
            run.optimizer.zero_grad()
            loss = self.loss(run.model, batch)
            loss.backward()
            return loss

        return run.optimizer.step(closure)
