import copy
import runpy
import sys

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

from support.jobs import assert_same_weights
from wellcar.engine import shortcuts
from wellcar.engine.batches.loader import _iterate
from wellcar.engine.distributed.batch_norm import is_batch_norm
from wellcar.engine.step import compile_model


def stepped(model, make, zero_grad, step):
    """The last layer gets its first gradient late, and then none again."""
    model = copy.deepcopy(model)
    optimizer = make([{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1].parameters(), "eps": 0.01}])
    for index in range(6):
        zero_grad(optimizer)
        (model if index in (2, 3) else model[0])(torch.ones(2, 3)).square().sum().backward()
        step(optimizer)
        optimizer.param_groups[0]["lr"] *= 0.5
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "betas": (0.5, 0.6)}, {"amsgrad": True}, {"fused": False}])
def test_weights_and_moments_are_those_of_the_optimizer_s_own_step(kind, options):
    def make(groups):
        return kind(groups, **{"fused": True, "weight_decay": 0.1, **options})

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    short = stepped(model, make, shortcuts.zero_grad, shortcuts.step)
    for ours, theirs in zip(short, stepped(model, make, kind.zero_grad, lambda one: one.step()), strict=True):
        assert_same_weights(ours, theirs)


@pytest.mark.parametrize("way", ["hook", "global hook", "wrapper", "subclass", "zero_grad"])
def test_what_a_user_adds_to_an_optimizer_still_runs(way, request):
    calls, weight = [], nn.Parameter(torch.ones(1))

    def noting(method):
        return lambda *args: (calls.append(way), method(*args))[1]

    own = {
        "subclass": {"step": noting(torch.optim.Adam.step)},
        "zero_grad": {"zero_grad": noting(torch.optim.Adam.zero_grad)},
    }
    optimizer = (type("Own", (torch.optim.Adam,), own[way]) if way in own else torch.optim.Adam)([weight], fused=True)
    if way == "hook":
        optimizer.register_step_pre_hook(lambda *args: calls.append(way))
    elif way == "global hook":
        request.addfinalizer(register_optimizer_step_post_hook(lambda *args: calls.append(way)).remove)
    elif way == "wrapper":
        optimizer.step = noting(optimizer.step)
    for _ in range(3):
        shortcuts.zero_grad(optimizer)
        weight.sum().backward()
        shortcuts.step(optimizer)
    assert calls == [way] * 3


def test_the_locked_torch_takes_the_shortcuts():
    assert shortcuts.ENABLED, "Add this version to TESTED_TORCH, and run the tests again."


@pytest.mark.parametrize("version", ["2.11.0", "2.141.0", "3.0.0+cu140"])
def test_another_torch_takes_the_public_way_and_needs_no_private_name(version, monkeypatch):
    with monkeypatch.context() as other:
        other.setattr(torch, "__version__", version)
        for module in ("torch.optim.adam", "torch.optim.optimizer"):
            other.setitem(sys.modules, module, None)
        public = runpy.run_path(shortcuts.__file__)

    def make(groups):
        return torch.optim.AdamW(groups, fused=True)

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    short = stepped(model, make, shortcuts.zero_grad, shortcuts.step)
    for ours, theirs in zip(short, stepped(model, make, public["zero_grad"], public["step"]), strict=True):
        assert_same_weights(ours, theirs)
    monkeypatch.delattr(torch, "_foreach_mul_")
    tensors = [torch.ones(2), torch.ones(1, dtype=torch.bfloat16)]
    public["multiply"](tensors, torch.tensor(0.5))
    assert [tensor.tolist() for tensor in tensors] == [[0.5, 0.5], [0.5]]


def test_on_another_torch_a_loader_makes_its_own_batches(monkeypatch):
    loader = DataLoader(TensorDataset(torch.ones(2), torch.ones(2)))
    assert type(_iterate(loader)) is not type(iter(loader))
    monkeypatch.setattr(shortcuts, "ENABLED", False)
    assert type(_iterate(loader)) is type(iter(loader))


def test_compiling_and_batch_norm_outlive_a_rename_of_torch_s_private_names(monkeypatch):
    model, modes = nn.Sequential(nn.BatchNorm1d(1)), []
    monkeypatch.setattr(nn.Module, "compile", lambda _, mode: modes.append(mode))
    monkeypatch.delattr(nn.modules.batchnorm, "_BatchNorm")
    compile_model(model, "default")
    assert modes == ["default"]
    assert "_compiled_call_impl" not in vars(model)
    assert list(map(is_batch_norm, model.modules())) == [False, True]
