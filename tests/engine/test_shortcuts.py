import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from support.jobs import assert_same_weights
from wellcar.engine import shortcuts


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
