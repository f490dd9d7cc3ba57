"""A task's own step, and optimizers with a closure, on one process. distributed/test_own_ranks.py has several."""

import copy
import re
import sys

import pytest
import torch
from torch import nn

import wellcar
from support.jobs import assert_same_weights, metric_lines
from support.own_steps import (
    Accumulating,
    Default,
    Lbfgs,
    OwnLbfgs,
    Rows,
    Scaled,
    Two,
    open_run,
    trained,
)
from support.toy import series
from wellcar.base.errors import Diverged, JobError
from wellcar.tasks.catalogue import task_class


def batches(session, epochs=2):
    for _ in range(epochs):
        yield from (share.micro_batches[0].batch for share in session.state.batches)
        session.state.batches.next_epoch()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_two_optimizers_give_the_weights_and_losses_of_a_plain_loop(tmp_path, capsys, precision):
    weights, _ = trained(Scaled, tmp_path, precision=precision, clip_norm=0.3, schedule="linear")

    plain = open_run(Scaled)
    task, model, seen = plain.state.parallel.task, plain.state.model, []
    optimizers = task.optimizer(model)
    for step, batch in enumerate(batches(plain)):
        losses = {}
        for name in "bba":
            optimizers[name].param_groups[0]["lr"] = {"a": 0.05, "b": 0.025}[name] * (1 - step / 6)
            with torch.autocast("cpu", enabled=precision == "bf16"):
                losses[name] = task.errors(model, batch).mean()
            model.zero_grad()
            losses[name].backward()
            nn.utils.clip_grad_norm_(model[name].parameters(), 0.3)
            optimizers[name].step()
        seen.append((losses["a"].item(), losses["b"].item()))
    assert_same_weights(weights, model.state_dict())

    a, b = (torch.tensor([7.0, 7, 1]) @ torch.tensor(seen[3:]) / 15).tolist()
    lines = metric_lines(capsys.readouterr().out)
    assert [lines[name][1] for name in ("a_loss", "b_loss", "loss")] == pytest.approx([a, b, a + b], rel=1e-4)
    assert list(series(tmp_path, "batch_a_loss").values()) == pytest.approx([pair[0] for pair in seen])
    assert (series(tmp_path, "lr_a")[4], series(tmp_path, "lr_b")[4]) == (0.025, 0.0125)
    assert len(series(tmp_path, "grad_norm_b")) == 6


class Zeroing(Rows):
    """Only the first step reaches `a`. Adam goes on moving it, since its gradients are then zeros and not None."""

    def train_step(self, run, batch):
        run.model["a"].requires_grad_(run.step == 0)
        run.optimizer.zero_grad(set_to_none=False)
        run.backward(loss := self.errors(run.model, batch).mean())
        run.optimizer.step()
        return loss


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Zeroing, {}),
        (Two, {"wellcar_ema_decay": 0.5}),
        (Scaled, {"precision": "fp16"}),
        (Accumulating, {}),
        (Lbfgs, {"micro_batch_size": 3}),
        (OwnLbfgs, {}),
    ],
)
def test_it_resumes_exactly_in_the_middle_of_an_epoch(tmp_path, kind, settings):
    weights, metrics = trained(kind, **settings)
    trained(kind, tmp_path, max_steps=5, **settings)
    resumed = trained(kind, tmp_path, **settings)
    assert_same_weights(resumed[0], weights)
    assert resumed[1] == metrics


def test_a_loss_that_some_steps_leave_out_is_a_mean_over_the_others():
    assert trained(Accumulating)[1]["late"] == pytest.approx((3 * 7 + 5 * 1) / 8)


def test_under_fp16_the_step_sees_true_gradients_and_skips_an_overflow():
    seen = []

    class Overflowing(Accumulating):
        def optimizer(self, model):
            return torch.optim.SGD(model.parameters(), 0.1)

        def errors(self, model, batch):
            seen.append(copy.deepcopy((model["b"].weight.detach(), model["b"].weight.grad)))
            return super().errors(model, batch) * (
                1e6 if len(seen) == 3 and self.settings.precision == "fp16" else 0.01
            )

    trained(Overflowing, max_steps=2)
    exact, seen[:] = seen[1][1], []
    trained(Overflowing, precision="fp16")
    torch.testing.assert_close(seen[1][1], exact, rtol=0.02, atol=1e-5)
    assert not torch.equal(seen[2][0], seen[0][0])
    assert torch.equal(seen[4][0], seen[2][0])


def test_under_fp16_a_gradient_outside_the_model_has_no_loss_scale():
    shift = torch.zeros((), requires_grad=True)

    class Shifting(Accumulating):
        def errors(self, model, batch):
            return super().errors(model, batch) / 100 + 3 * shift

    trained(Shifting, precision="fp16", max_steps=2)
    assert shift.grad.item() == pytest.approx(6)


def test_under_fp16_an_overflow_that_the_step_clamps_away_is_still_skipped():
    class Clamping(Rows):
        def train_step(self, run, batch):
            run.optimizer.zero_grad()
            run.backward(loss := run.model["b"].bias.half().sum() * 4)
            nn.utils.clip_grad_value_(run.model.parameters(), 1)
            run.optimizer.step()
            return loss

    # 4 times the scale fits in fp16 once that has been halved three times.
    weights, _ = trained(Clamping, precision="fp16", max_steps=4)
    assert_same_weights(weights, trained(Clamping, max_steps=1)[0])


class Keeping(Two):
    """The teacher never changes, and `own` is a part of the model."""

    def train_step(self, run, batch):
        if not hasattr(self, "target"):
            self.own, self.teacher, self.target = run.model["a"], nn.Linear(1, 1), copy.deepcopy(run.model)
            self.further = {"b": torch.optim.Adam(run.model["b"].parameters())}
        losses = super().train_step(run, batch)
        self.further["b"].step()
        self.target["b"].weight.data.lerp_(run.model["b"].weight.data, 0.5)
        return losses


def test_a_network_or_an_optimizer_that_checkpoints_would_miss_is_named(tmp_path, capsys):
    trained(Keeping, tmp_path)
    named = re.findall(r"Warning: (\S+) changes in training, but is in no checkpoint", capsys.readouterr().err)
    assert sorted(named) == ["Keeping.further", "Keeping.target"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_scheduler_that_the_step_drives_composes_with_the_warmup(precision):
    rates = []

    class Halving(Rows):
        def optimizer(self, model):
            optimizer = torch.optim.SGD(model.parameters(), 0.08)
            optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return optimizer

        def train_step(self, run, batch):
            run.optimizer.zero_grad()
            run.backward(loss := self.errors(run.model, batch).mean() / 100)
            run.optimizer.step()
            self.scheduler.step()
            return loss

    trained(Halving, warmup=4, max_steps=5, precision=precision)
    assert rates == pytest.approx([0.08 / 4, 0.04 / 2, 0.02 * 3 / 4, 0.01, 0.005])


def test_a_streams_epoch_that_ends_at_max_steps_is_reported_once(tmp_path):
    class Stream:
        def __iter__(self):
            return iter([{"x": torch.ones(3), "y": torch.ones(1)}] * 14)

    class Epochs(wellcar.Callback):
        def on_epoch(self, run, metrics):
            ended.append(run.step)

    ended, kind = [], having(Default, datasets=lambda self: {"train": Stream()})
    for steps in (2, 4):
        trained(kind, tmp_path, callbacks=[Epochs()], max_steps=steps)
    assert ended == [2, 4]


def test_a_named_loss_can_be_monitored():
    assert "b_loss" in trained(Two, monitor="b_loss")[1]
    with pytest.raises(wellcar.UserError, match="Did you mean 'b_loss'"):
        trained(Two, monitor="bb_loss")


def test_a_named_loss_that_is_not_finite_fails_the_job_or_is_rewound(tmp_path):
    class Unstable(Two):
        def train_step(self, run, batch):
            return super().train_step(run, batch) | {"odd": float("nan") if run.step == 4 else 0.0}

    with pytest.raises(Diverged, match="NaN at step 5"):
        trained(Unstable)
    weights, _ = trained(Unstable, tmp_path, wellcar_on_divergence="rewind", max_steps=5, epochs=2)
    assert_same_weights(weights, trained(Two, epochs=1)[0])


def test_compile_reaches_the_networks_in_a_container(monkeypatch):
    compiled = []
    monkeypatch.setattr("wellcar.engine.session.compile_model", lambda part, mode: compiled.append(part))
    model = open_run(Two, compile=True).state.model
    assert compiled == [model["a"], model["b"]]


def having(base, **methods):
    return type("Mine", (base,), methods)


def with_validation(task):
    return Rows.datasets(task) | {"validation": Rows.datasets(task)["train"]}


def test_validation_is_scored_by_loss():
    kind = having(Two, datasets=with_validation, loss=Default.loss)
    session = open_run(kind)
    metrics = session.run(lambda result: None).metrics
    whole = Rows().datasets()["train"].take(torch.arange(15))
    assert metrics["val_loss"] == pytest.approx(Default().loss(session.state.model, whole).item())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (having(Two, optimizer=lambda *both: list(Two.optimizer(*both).values())), {}, "a dict of them.*gave a list"),
        (having(Default, optimizer=Two.optimizer), {}, "must step them in train_step"),
        (having(Two, train_step=lambda self, run, batch: None), {}, "must return a tensor.*Got NoneType"),
        (having(Two, train_step=lambda self, run, batch: {"total_loss": 1}), {}, "a loss named 'total_loss'"),
        (having(Two, datasets=with_validation), {}, "validation data, but Mine has no loss"),
        (Two, {"micro_batch_size": 2}, "does not work with micro_batch_size"),
        (Two, {"precision": "fp16"}, r"must call run.backward\(loss\)"),
        (Two, {"compile": True, "compile_mode": "reduce-overhead"}, "does not work with compile_mode"),
        (Lbfgs, {"precision": "fp16"}, "closure does not work with fp16"),
        (OwnLbfgs, {"precision": "fp16"}, "closure does not work with fp16"),
    ],
)
def test_what_cannot_work_is_refused_by_name(kind, settings, message):
    with pytest.raises(wellcar.UserError, match=message):
        trained(kind, **settings)


def test_running_out_of_memory_is_not_met_with_micro_batches():
    kind = having(Two, before_step=lambda self, part: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(JobError, match=r"Out of memory in Mine.train_step.*Lower batch_size"):
        trained(kind)


EARLIER = """
import wellcar
from support.own_steps import Default

class Counting(wellcar.Callback):
    def __init__(self, task):
        self.task = task

    def on_step(self, run):
        {call}

class Earlier(Default):
    calls = 0

    def train_step(self, {parameters}):
        Earlier.calls += 1
"""


@pytest.mark.parametrize(
    ("parameters", "call", "calls", "warning"),
    [
        ("model, batch", "self.task.train_step(run.model, None)", 6, None),
        ("run, batch", "self.task.train_step(run, None)", 6, "own code refers to it in earlier.py, line 10"),
        ("model, batch", "pass", 0, "Nothing calls Earlier.train_step"),
    ],
)
def test_a_train_step_that_the_task_already_had_stays_its_own(tmp_path, capsys, parameters, call, calls, warning):
    (tmp_path / "earlier.py").write_text(EARLIER.format(parameters=parameters, call=call))
    kind = task_class(f"{tmp_path}/earlier.py:Earlier")
    weights, _ = trained(kind, callbacks=[sys.modules[kind.__module__].Counting(kind())])
    said = capsys.readouterr().err
    assert warning in said if warning else "Warning" not in said
    assert kind.calls == calls
    assert_same_weights(weights, trained(Default)[0])


@pytest.mark.parametrize(("kind", "settings"), [(Lbfgs, {}), (Lbfgs, {"micro_batch_size": 3}), (OwnLbfgs, {})])
def test_lbfgs_gives_the_weights_of_a_plain_loop(kind, settings):
    plain = open_run(Lbfgs)
    task, model = plain.state.parallel.task, plain.state.model
    optimizer = task.optimizer(model)
    for batch in batches(plain, epochs=1):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := task.loss(model, batch)).backward()
            return loss

        optimizer.step(closure)
    tolerance = 1e-3 if settings else 0
    torch.testing.assert_close(trained(kind, epochs=1, **settings)[0], dict(model.state_dict()), rtol=0, atol=tolerance)


def test_clipping_leaves_out_gradients_that_no_optimizer_uses():
    def optimizer(task, model):
        return torch.optim.SGD(model["b"].parameters(), 0.1)

    def frozen(task):
        model = Rows.model(task)
        model["a"].requires_grad_(False)
        return model

    kinds = having(Default, optimizer=optimizer), having(Default, optimizer=optimizer, model=frozen)
    assert_same_weights(*(trained(kind, clip_norm=0.1)[0] for kind in kinds))
