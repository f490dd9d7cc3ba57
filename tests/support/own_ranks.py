"""What each rank runs for engine/distributed/test_own_ranks.py. It leaves what it found in rank-N.pt."""

import contextlib
import io
from pathlib import Path

import torch
from torch import nn

import wellcar
from support.own_steps import Accumulating, Clipping, Default, Lbfgs, OwnLbfgs, Rows, Two, trained
from wellcar.engine.distributed.world import World, join_world


class Sgd(Rows):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


class Counted(Sgd):
    """A mean over some of the rows. A rank that has none of them takes no backward pass."""

    def train_step(self, run, batch):
        chosen = batch["x"][:, :1] > -0.2
        loss = wellcar.Loss((self.errors(run.model, batch) * chosen).sum() / chosen.sum().clamp(min=1), chosen.sum())
        run.optimizer.zero_grad()
        if chosen.any():
            run.backward(loss)
        run.optimizer.step()
        return loss


class ByHand(Sgd):
    def train_step(self, run, batch):
        loss, parameters = self.errors(run.model, batch).mean(), list(run.model.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        run.optimizer.step()
        return loss


class Routed(Sgd):
    """Some ranks have no gradient for an expert, the table's is sparse, and one parameter never has any."""

    def model(self):
        parts = {"experts": nn.ModuleList(nn.Linear(3, 1) for _ in "ab"), "idle": nn.Linear(1, 1)}
        return nn.ModuleDict(parts | {"table": nn.Embedding(2, 1, sparse=True)})

    def optimizer(self, model):
        groups = [{"params": model[name].parameters(), "weight_decay": 0.1 * (name == "idle")} for name in model]
        return torch.optim.SGD(groups, 0.1)

    def train_step(self, run, batch):
        routes = (batch["x"][:, 0] > 0.5).long()
        output = torch.stack([run.model["experts"][int(to)](row) for to, row in zip(routes, batch["x"], strict=True)])
        loss = (output + run.model["table"](routes) - batch["y"]).square().mean()
        run.optimizer.zero_grad()
        loss.backward()
        assert run.model["table"].weight.grad.is_sparse
        run.optimizer.step()
        return loss


class Tally(Two):
    def model(self):
        model = super().model()
        model.register_buffer("tally", torch.zeros(()))
        return model

    def errors(self, model, batch):
        errors = super().errors(model, batch) * (1 + model.tally)
        model.tally = model.tally + batch["x"].mean().abs() / 10
        return errors


class Toggling(Two):
    def train_step(self, run, batch):
        for name, optimizer in run.optimizers.items():
            run.model.requires_grad_(False)[name].requires_grad_(True)
            optimizer.zero_grad()
            (loss := self.errors(run.model, batch).mean()).backward()
            optimizer.step()
        return loss


class Streaming(Two):
    def datasets(self):
        rows = super().datasets()["train"]
        return {"train": Stream([{name: column[row] for name, column in rows.columns.items()} for row in range(2)])}


class Stream:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Disagreeing(Two):
    def train_step(self, run, batch):
        run.optimizers["ab"[run.rank > 0]].step()
        return 0


class HeadAlone(Sgd, Default):
    def optimizer(self, model):
        return super().optimizer(model["b"])


class FrozenAtFirst(HeadAlone):
    def model(self):
        model = super().model()
        model["a"].requires_grad_(False)
        return model


class Unfreeze(wellcar.Callback):
    def on_step(self, run):
        if run.step == 2:
            run.optimizer.add_param_group({"params": run.model["a"].requires_grad_().parameters()})


class NewLayer(wellcar.Callback):
    """Each rank makes it with other values."""

    def on_step(self, run):
        if run.step == 2:
            run.model["a"].append(layer := nn.PReLU(init=0.1 * (1 + run.rank)))
            run.optimizer.add_param_group({"params": layer.parameters()})


class Stepping(wellcar.Callback):
    """It trains the frozen part of the model, or a network of its own, on this rank's random numbers."""

    def __init__(self, inside, ranks=range(9)):
        self.inside, self.ranks = inside, ranks

    def on_start(self, run):
        self.device = run.model["b"].weight.device
        self.generator = run.model["a"] if self.inside else nn.Linear(3, 1).to(self.device)
        self.optimizer = torch.optim.SGD(self.generator.parameters(), 0.1)

    def on_step(self, run):
        if run.rank in self.ranks:
            self.generator.requires_grad_(True).zero_grad()
            self.generator(torch.randn(2, 3, device=self.device)).sum().backward()
            self.optimizer.step()
            self.generator.requires_grad_(False)


class Nudge(wellcar.Callback):
    """As another kind of processor would round."""

    def on_step(self, run):
        run.model["b"].weight.data.mul_(1 + 2e-7 * run.rank)


COMPARED = {
    "two": (Two, {"clip_norm": 0.3}),
    "clipping": (Clipping, {}),
    "accumulating": (Accumulating, {}),
    "counted": (Counted, {}),
    "by hand": (ByHand, {}),
    "routed": (Routed, {}),
    "toggling": (Toggling, {}),
    "stream": (Streaming, {"batch_size": 16}),
    "new layer": (Default, {"callbacks": [NewLayer()]}),
    "lbfgs": (Lbfgs, {"max_steps": 2}),
    "own lbfgs": (OwnLbfgs, {"max_steps": 2}),
    "unfrozen": (FrozenAtFirst, {"callbacks": [Unfreeze()]}),
    "unfrozen and sharded": (FrozenAtFirst, {"callbacks": [Unfreeze()], "strategy": "fsdp"}),
}
RESUMED = {
    "accumulating": (Accumulating, {}),
    "buffer": (Tally, {}),
    "fp16": (Clipping, {"precision": "fp16"}),
    "lbfgs": (Lbfgs, {}),
    "unfrozen": (FrozenAtFirst, {"callbacks": [Unfreeze()]}),
    "toggling": (Toggling, {"wellcar_ema_decay": 0.5}),
}
TOLD = {
    "inside": (FrozenAtFirst, {"callbacks": [Stepping(inside=True)], "batch_size": 3}),
    "in DDP": (HeadAlone, {"callbacks": [Stepping(inside=True)]}),
    "outside": (Default, {"callbacks": [Stepping(inside=False)]}),
    "probe": (Default, {"callbacks": [Stepping(inside=False, ranks=[0])]}),
    "rounding": (Default, {"callbacks": [Nudge()]}),
    "disagreeing": (Disagreeing, {}),
    "sharded": (Two, {"strategy": "fsdp"}),
    "sharded lbfgs": (Lbfgs, {"strategy": "fsdp"}),
    "stray pass": (Default, {"callbacks": [Stepping(inside=True)]}),
}


def main():
    world = join_world(torch.device("cpu"))
    found = {"together": {}, "alone": {}, "whole": {}, "resumed": {}, "told": {}}

    def train(kind, folder=None, on=world, **settings):
        return trained(kind, folder, on, **{"precision": "fp32", **settings})

    for name, (kind, settings) in COMPARED.items():
        found["together"][name] = train(kind, **settings)
        found["alone"][name] = train(kind, on=World(world.device), **settings)
    for name, (kind, settings) in RESUMED.items():
        found["whole"][name] = train(kind, **settings)
        train(kind, Path(name), max_steps=5, **settings)
        found["resumed"][name] = train(kind, Path(name), **settings)
    for name, (kind, settings) in TOLD.items():
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                train(kind, **settings)
            except wellcar.UserError as error:
                said.write(f"Error: {error}")
        found["told"][name] = said.getvalue()
    torch.save(found, f"rank-{world.rank}.pt")
