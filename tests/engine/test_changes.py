"""What a callback changes in the model, the optimizer or a scheduler holds across a resume and a rewind."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import wellcar
from support.callbacks import with_callback
from support.tagger import Tagger


class Does(wellcar.Callback):
    """Calls `start` in every on_start, and `e1`, `e2` and so on after those epochs."""

    def __init__(self, **actions):
        self.actions = actions

    def on_start(self, run):
        self.actions.get("start", id)(run)

    def on_epoch(self, run, metrics):
        self.actions.get(f"e{run.epoch}", id)(run)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self._shift, self.last, self.length, self.cache = 1.0, 0.0, None, 0, None

    def forward(self, rows):
        self.last = rows.detach()
        return rows * self.factor + self._shift


def fit(epochs, callback, folder=None, make=lambda net: torch.optim.Adam(net[1:].parameters(), 0.02), **settings):
    """An epoch is four steps. The first layer is frozen, and in no optimizer."""
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(16, 3), torch.randn(16, 1)), batch_size=4)
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.4), nn.Tanh(), Scaled(), nn.Linear(4, 1)]
    net = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), *layers)
    optimizer = make(net)
    trainer = wellcar.Trainer(callbacks=[callback], checkpoint_dir=folder, **settings)
    trainer.run(loader, net, optimizer, nn.MSELoss(), epochs, device="cpu")
    return net.state_dict()


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def unfreeze(run):
    run.model[0].requires_grad_()
    run.optimizer.add_param_group({"params": run.model[0].parameters(), "lr": 0.005, "name": "backbone"})


def extend(run):
    run.optimizer.param_groups[0]["params"][:0] = run.model[0].requires_grad_().parameters()


def take_out(run):
    run.optimizer.param_groups[0]["params"].pop()


def put_back(run):
    run.optimizer.param_groups[0]["params"].append(run.model[-1].bias)


def halve_dropout(run):
    run.model[3].p /= 2


def halve_rate(run):
    run.optimizer.param_groups[0]["lr"] /= 2


def new_head(run):
    run.model[-1] = nn.Linear(4, 1)
    run.optimizer.add_param_group({"params": run.model[-1].parameters()})


def again(action):
    """As a program does that was written when a resume lost the change."""
    return {"e1": action, "start": lambda run: run.epoch and action(run)}


CHANGES = {
    "a new group": {"e1": unfreeze},
    "a new group, again at each start": again(unfreeze),
    "a new group from the start": {"start": unfreeze},
    "a longer group": {"e1": extend},
    "a longer group, again at each start": again(extend),
    "out of its group and back": {"e1": take_out, "e3": put_back},
    "trained for a while": {"e1": unfreeze, "e2": lambda run: run.model[0].requires_grad_(False)},
    "frozen at the start": {
        "start": lambda run: run.model[1].requires_grad_(False),
        "e1": lambda run: run.model[1].requires_grad_(),
    },
    "evaluation mode": {"e1": lambda run: run.model[2].eval()},
    "evaluation mode at the start": {"start": lambda run: run.model.eval(), "e1": lambda run: run.model[3].train()},
    "dropout": {"e1": halve_dropout},
    "dropout, again at each start": again(halve_dropout),
    "dropout from the start": {"start": halve_dropout, "e1": halve_dropout},
    "attributes of a layer that keeps its input": {"e1": lambda run: vars(run.model[5]).update(factor=0.5, _shift=1.0)},
    "options": {"e1": lambda run: run.optimizer.param_groups[0].update(betas=(0.5, 0.9), weight_decay=0.1)},
    "the rate from the start": {"start": halve_rate, "e1": halve_rate},
    "a layer like the old one": {"e1": new_head},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_job_that_resumes_after_each_epoch_ends_as_an_undisturbed_one(name, tmp_path, capsys):
    whole = fit(4, Does(**CHANGES[name]))
    assert not all(map(torch.equal, whole.values(), fit(4, Does()).values()))
    for epochs in (1, 2, 3, 4):
        resumed = fit(epochs, Does(**CHANGES[name]), tmp_path)
    assert_same(resumed, whole)
    assert "Warning" not in capsys.readouterr().err


def test_a_value_that_on_start_sets_only_on_resume_holds(tmp_path):
    def change(run):
        run.model[3].p, run.optimizer.param_groups[0]["lr"] = 0.05, 0.001

    fit(2, Does(e1=halve_dropout), tmp_path)
    assert_same(fit(3, Does(start=change), tmp_path), fit(3, Does(e1=halve_dropout, e2=change)))


def test_a_saved_file_restores_the_changes_too(tmp_path):
    def change(run):
        unfreeze(run)
        halve_dropout(run)
        run.save(tmp_path / "state.pt")

    whole = fit(2, Does(e1=change), warmup=6)
    assert_same(fit(2, Does(start=lambda run: run.restore(tmp_path / "state.pt")), warmup=6), whole)


@pytest.mark.parametrize("name", ["a new group", "dropout", "dropout from the start", "trained for a while"])
def test_a_file_that_on_start_saves_after_a_resume_has_the_earlier_changes(name, tmp_path):
    path, actions = tmp_path / "state.pt", CHANGES[name]
    start = actions.get("start", id)
    fit(2, Does(**actions), tmp_path / "job", warmup=10)
    whole = fit(3, Does(start=lambda run: (run.save(path), start(run))), tmp_path / "job", warmup=10)
    assert_same(whole, fit(3, Does(**actions), warmup=10))
    assert_same(fit(3, Does(start=lambda run: (run.restore(path), start(run))), warmup=10), whole)


def test_a_parameter_of_the_callbacks_own_must_be_added_again(tmp_path):
    def callback(again):
        bias = nn.Parameter(torch.zeros(()))

        def start(run):
            run.model.register_forward_hook(lambda model, rows, output: output + bias)
            if again and run.epoch:
                add(run)

        def add(run):
            run.optimizer.add_param_group({"params": [bias]})

        return Does(start=start, e1=add)

    fit(2, callback(again=False), tmp_path)
    with pytest.raises(wellcar.UserError, match="add it to the optimizer again in on_start"):
        fit(3, callback(again=False), tmp_path)
    assert_same(fit(3, callback(again=True), tmp_path), fit(3, callback(again=False)))


def grow_cache(run):
    run.model[5].length, run.model[5].cache = 8, torch.ones(8)


@pytest.mark.parametrize(
    ("actions", "named"),
    [
        ({"e1": lambda run: run.model.add_module("4", nn.ReLU())}, "`class` of 4 is not as it was"),
        ({"e1": lambda run: run.model[1].register_forward_hook(lambda *_: None)}, "`hooks` of 1 is not"),
        ({"e1": lambda run: run.model[1].bias.register_hook(lambda grad: -grad)}, "`hooks` of 1.bias is not"),
        ({"e1": lambda run: setattr(run.model[4], "forward", torch.relu)}, "`forward` of 4 is not"),
        ({"e1": lambda run: setattr(run, "optimizer", None)}, "run.optimizer cannot be replaced"),
        ({"e1": lambda run: run.model[0].requires_grad_()}, "0.weight has been unfrozen, but no optimizer holds it"),
        ({"e1": grow_cache}, "`length` of 5 is not restored"),
        ({"start": new_head}, "on_start has replaced 6.weight"),
    ],
)
def test_what_cannot_be_restored_is_named(actions, named, tmp_path, capsys):
    for epochs in (1, 2):
        fit(epochs, Does(**actions), tmp_path)
    assert named in capsys.readouterr().err


def test_a_layer_of_another_size_is_named_at_the_save_and_refused_at_the_resume(tmp_path, capsys):
    callback = Does(e1=lambda run: run.model.append(nn.Linear(1, 1)))
    fit(2, callback, tmp_path)
    assert "7.weight was added, removed or resized" in capsys.readouterr().err
    with pytest.raises(wellcar.UserError, match=r"7\.bias was added"):
        fit(3, callback, tmp_path)


def test_the_best_weights_are_right_for_a_layer_that_was_frozen_then_and_trained_later(train):
    seen = {}

    def note(run):
        seen[run.epoch] = copy.deepcopy(run.model.state_dict())
        run.model[0].requires_grad_(run.epoch == 1)
        run.model[2].requires_grad_(False)
        if run.epoch == 1:
            run.optimizer.add_param_group({"params": run.model[0].parameters()})

    class Frozen(with_callback(Does(e1=note, e2=note, e3=note))):
        def model(self):
            model = super().model()
            model[0].requires_grad_(False)
            return model

    for mode, best in [("max", 1), ("min", 3)]:
        for epochs in (1, 2, 3):
            result = train(Frozen, mode, epochs=epochs, monitor="val_loss", monitor_mode=mode)
        assert_same(dict(result.weights), dict(seen[best]))
    assert not torch.equal(seen[1]["0.weight"], seen[3]["0.weight"])


def test_a_rewind_undoes_the_changes_since_its_checkpoint(train):
    def change(run):
        run.optimizer.add_param_group({"params": [run.optimizer.param_groups[0]["params"].pop()]})
        run.model[1][0][2].p /= 2
        run.model[0].requires_grad_(False)

    class Stepping(Does):
        def on_start(self, run):
            self.scheduler = lr_scheduler.StepLR(run.optimizer, 3, 0.5)

        def on_step(self, run):
            if run.step < 4:
                self.scheduler.step()

    settings = {"nan_at": 9, "wellcar_on_divergence": "rewind", "epochs": 2, "warmup": 10}
    late = train(with_callback(Stepping(e1=change)), "late", **settings, checkpoint_every="7")
    early = train(with_callback(Stepping(e1=change)), **settings)
    assert_same(early.weights, late.weights)


SCHEDULERS = {
    "chainable": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "closed form": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "by milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 9]),
    "with momentum": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20),
    "in sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.LinearLR(optimizer, 1, 0.1)], [6]
    ),
}


class Scheduling(wellcar.Callback):
    """It has no state_dict. `used` has the rate of each of the optimizer's steps."""

    def __init__(self, make, winds_forward=False):
        self.make, self.winds_forward, self.used = make, winds_forward, []

    def on_start(self, run):
        run.optimizer.register_step_pre_hook(lambda one, *_: self.used.append(float(one.param_groups[-1]["lr"])))
        self.scheduler = self.make(run.optimizer)
        for _ in range(run.step * self.winds_forward):
            self.scheduler.step()

    def on_step(self, run):
        self.scheduler.step()


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_schedule_multiplies_a_schedulers_rate_and_both_resume(name, rate, tmp_path, capsys):
    def make(net):
        return torch.optim.Adam(net.parameters(), rate(0.02))

    alone, both = Scheduling(SCHEDULERS[name]), Scheduling(SCHEDULERS[name])
    fit(3, alone, make=make)
    fit(3, both, make=make, warmup=4, schedule="linear")
    factors = [1 / 4, 2 / 4, 3 / 4, 1, *(1 - step / 8 for step in range(8))]
    assert both.used == pytest.approx([own * factor for own, factor in zip(alone.used, factors, strict=True)])
    for epochs in (1, 2, 3):
        resumed = fit(epochs, Scheduling(SCHEDULERS[name], winds_forward=epochs == 3), tmp_path, make, warmup=10)
    assert_same(resumed, fit(3, Scheduling(SCHEDULERS[name]), make=make, warmup=10))
    assert "Warning" not in capsys.readouterr().err


def test_a_plateau_that_no_callback_holds_resumes_and_keeps_its_rate_at_the_end(tmp_path):
    held = []

    def make(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        held[:] = [lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)]
        return optimizer

    for epochs in range(1, 6):
        fit(epochs, Does(**{f"e{epochs}": lambda run: held[0].step(1.0)}), tmp_path, make, warmup=30)
    assert held[0].optimizer.param_groups[0]["lr"] == 0.025


def test_a_scheduler_that_is_made_too_late_for_its_state_is_named(tmp_path, capsys):
    held = []
    for epochs in (2, 3):
        fit(epochs, Does(e1=lambda run: held.append(lr_scheduler.StepLR(run.optimizer, 2))), tmp_path)
    assert "The job had a StepLR at the checkpoint" in capsys.readouterr().err


class Watching(Does):
    def __init__(self, **actions):
        super().__init__(**actions)
        self.used = []

    def on_start(self, run):
        run.optimizer.register_step_pre_hook(lambda one, *_: self.used.append(one.param_groups[-1]["lr"]))


@pytest.mark.parametrize(
    ("action", "peak", "warns"),
    [
        (halve_rate, 0.01, True),
        (lambda run: run.optimizer.param_groups[0].update(lr=0.015), 0.015, True),
        (unfreeze, 0.005, False),
        (lambda run: run.optimizer.add_param_group({**run.optimizer.param_groups[0], "params": []}), 0.02, False),
    ],
)
def test_a_rate_that_a_callback_sets_in_the_warm_up_becomes_the_peak(action, peak, warns, tmp_path, capsys):
    callback = Watching(e1=action)
    for epochs in (1, 2, 3):
        fit(epochs, callback, tmp_path, warmup=10)
    assert callback.used[4:] == pytest.approx([peak * min(1, step / 10) for step in range(5, 13)])
    assert ("Your code set a learning rate" in capsys.readouterr().err) == warns


def test_a_callback_that_only_reads_the_rate_sees_the_scheduled_one():
    seen = []
    fit(1, Does(e1=lambda run: seen.append(run.optimizer.param_groups[0]["lr"])), warmup=8)
    assert seen == [0.01]


def test_the_schedule_multiplies_a_rate_that_train_step_sets(train):
    used = []

    class Own(Tagger):
        def optimizer(self, model):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer.register_step_pre_hook(lambda one, *_: used.append(one.param_groups[0]["lr"]))
            self.scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
            return optimizer

        def train_step(self, run, batch):
            run.optimizer.zero_grad()
            run.backward(loss := self.loss(run.model, batch))
            run.optimizer.step()
            self.scheduler.step()
            return loss

    for steps in (2, 6):
        train(Own, "job", max_steps=steps, warmup=4)
    assert used == pytest.approx([0.1 * 0.5**step * min(1, (step + 1) / 4) for step in range(6)])


def test_the_state_of_an_optimizer_comes_back_in_its_own_types(session):
    class Counting(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter] = {"count": torch.tensor(2**24 + 1), "phase": "late", "past": [None, 0.1, 3]}

    kind = type("Counted", (Tagger,), {"optimizer": lambda self, model: Counting(model.parameters())})
    session(kind, "job", max_steps=1).run(lambda result: None)
    entry = session(kind, "job").state.optimizer.state_dict()["state"][0]
    assert (entry.pop("count").item(), entry) == (2**24 + 1, {"phase": "late", "past": [None, 0.1, 3]})


@pytest.mark.parametrize("name", [None, "chainable", "closed form"])
def test_a_job_that_goes_on_with_a_lower_rate_has_the_rates_of_one_that_began_with_it(train, name):
    def used(folder, **settings):
        callback = Scheduling(SCHEDULERS[name]) if name else Watching()
        train(with_callback(callback), folder, warmup=10, **settings)
        return callback.used

    used("job", lr=0.02, epochs=1)
    assert used("job", lr=0.002, epochs=2) == pytest.approx(used(None, lr=0.002, epochs=2)[6:])
