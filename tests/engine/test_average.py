"""`ema_decay`: the average of the weights is what is evaluated, kept and saved."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wellcar
from support.callbacks import StopAt, with_callback
from support.tagger import Tagger
from wellcar.base.errors import Diverged
from wellcar.engine.average import Average
from wellcar.settings.values import validate

DECAY = {"wellcar_ema_decay": 0.8}


class Trajectory(wellcar.Callback):
    def __init__(self):
        self.weights = []

    def on_step(self, run):
        self.weights.append({name: value.clone() for name, value in run.model.state_dict().items()})

    def average(self, steps=None, decay=0.8):
        weights = self.weights[:steps]
        shares = decay ** torch.arange(len(weights) - 1, -1, -1, dtype=torch.float64)
        stacked = {name: torch.stack([one[name].double() for one in weights], -1) for name in weights[0]}
        return {name: values @ shares / shares.sum() for name, values in stacked.items()}


def assert_near(weights, expected):
    torch.testing.assert_close(dict(weights), expected, check_dtype=False, rtol=0, atol=2e-6)


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_the_best_weights_are_the_average_at_their_step_and_training_is_as_without_it(session, train):
    plain, averaged = Trajectory(), Trajectory()
    train(with_callback(plain))
    job = session(with_callback(averaged), **DECAY)
    result = job.run(lambda result: None)
    assert_same(averaged.weights, plain.weights)
    assert_near(result.weights, averaged.average(job.state.best.step))
    other = session()
    other.state.model.load_state_dict(result.weights)
    assert other.loop.evaluate(other.loop.validation, "val").values["val_loss"] == result.metrics["val_loss"]


@pytest.mark.parametrize("step", [3, 8])
def test_a_stopped_job_saves_its_average_and_resumes_exactly(train, step):
    whole = train(**DECAY)
    assert not train(with_callback(StopAt(step)), "job", **DECAY).complete
    resumed = train(folder="job", **DECAY)
    assert_same(resumed.weights, whole.weights)
    assert resumed.metrics["val_loss"] == whole.metrics["val_loss"]


class Mixed(nn.Module):
    """It has each kind of tensor that an average must tell apart."""

    def __init__(self):
        super().__init__()
        self.frozen, self.lazy = nn.Linear(3, 4).requires_grad_(False), nn.LazyLinear(4)
        self.norm, self.one, self.tied = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.one.weight
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, rows):
        return (self.tied(self.one(self.norm(self.lazy(self.frozen(rows))))) + self.mask).softmax(-1)


def fit(epochs, *callbacks, network=Mixed, **settings):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(16, 3), torch.rand(16, 4)), batch_size=4)
    model = network()
    trainer = wellcar.Trainer(callbacks=callbacks, **{"ema_decay": 0.8, **settings})
    trainer.run(loader, model, torch.optim.Adam(model.parameters(), 0.02), nn.MSELoss(), epochs, device="cpu")
    return model.state_dict()


def test_weights_and_norm_statistics_are_averaged_and_a_finished_job_goes_on_from_its_own_weights(tmp_path):
    seen = Trajectory()
    whole = fit(3, seen)
    assert_near(whole, seen.average() | {"norm.num_batches_tracked": torch.tensor(12)})
    assert_near(fit(2, checkpoint_dir=tmp_path), seen.average(8) | {"norm.num_batches_tracked": torch.tensor(8)})
    assert_same(fit(3, checkpoint_dir=tmp_path), whole)


def test_each_trained_weight_has_one_copy(tmp_path):
    class Save(wellcar.Callback):
        def on_epoch(self, run, metrics):
            run.save(tmp_path / "state.pt")

    fit(1, Save())
    layers = {
        "lazy": "weight bias",
        "norm": "weight bias running_mean running_var",
        "one": "weight bias",
        "tied": "bias",
    }
    expected = {f"{layer}.{name}" for layer, names in layers.items() for name in names.split()}
    assert torch.load(tmp_path / "state.pt")["average"]["weights"].keys() == expected


def test_a_weight_joins_the_average_once_it_is_unfrozen_and_stays_once_it_is_frozen(tmp_path):
    class Turn(Trajectory):
        def on_epoch(self, run, metrics):
            if run.epoch == 1:
                run.model.frozen.requires_grad_()
                run.model.one.requires_grad_(False)

    seen = Turn()
    whole = fit(3, seen)
    assert_near({"weight": whole["one.weight"]}, {"weight": seen.average()["one.weight"]})
    seen.weights[:4] = [seen.weights[4]] * 4
    assert_near({"weight": whole["frozen.weight"]}, {"weight": seen.average()["frozen.weight"]})
    for epochs in (1, 2, 3):
        resumed = fit(epochs, Turn(), checkpoint_dir=tmp_path)
    assert_same(resumed, whole)


def test_weights_in_bf16_are_averaged_in_fp32_and_get_their_own_values_back():
    layer = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    average, address = Average(layer, 0.999), layer.weight.data_ptr()
    for value in [1] * 1000 + [2] * 1000:
        nn.init.constant_(layer.weight, value)
        average.update()
    with average.swapped_in():
        assert layer.weight.item() == pytest.approx(1 + 1 / (1 + 0.999**1000), abs=2**-8)
        assert layer.weight.data_ptr() == address
    assert layer.weight.item() == 2


def test_the_test_set_and_on_end_get_the_best_average_though_training_went_on(session):
    class Last(Trajectory):
        def on_end(self, run, metrics):
            self.at_end = {name: value.clone() for name, value in run.model.state_dict().items()}

    seen = Last()

    class Tested(with_callback(seen)):
        def datasets(self):
            sets = super().datasets()
            return {**sets, "test": sets["validation"]}

    result = session(Tested, **DECAY, monitor="val_loss", monitor_mode="max").run(lambda result: None)
    assert_near(seen.at_end, seen.average(6))
    assert result.metrics["test_loss"] == result.metrics["val_loss"]


def test_a_job_that_stops_or_diverges_before_any_best_saves_the_average(session, train):
    seen, saved = Trajectory(), []
    with pytest.raises(Diverged):
        session(with_callback(seen), "nan", **DECAY, nan_at=5, checkpoint_every="2").run(saved.append)
    assert_near(saved[0].weights, seen.average(2))
    assert_near(train(with_callback(StopAt(3)), **DECAY).weights, seen.average(3))


def test_a_rewind_takes_the_average_back(train):
    seen = Trajectory()
    settings = {**DECAY, "nan_at": 6, "wellcar_on_divergence": "rewind", "epochs": 2, "checkpoint_every": "2"}

    class Kept(wellcar.Callback):
        def on_step(self, run):
            seen.on_step(run)

        def state_dict(self):
            return {"steps": len(seen.weights)}

        def load_state_dict(self, state):
            del seen.weights[state["steps"] :]

    result = train(with_callback(Kept()), "job", **settings, monitor="loss")
    assert len(seen.weights) == 10
    assert_near(result.weights, seen.average())


def test_a_task_keeps_a_setting_of_that_name(train):
    class Own(Tagger):
        class Settings(Tagger.Settings):
            ema_decay: float = 0.5

    settings = validate(Own.Settings, {"ema_decay": 0.8})
    assert (settings.ema_decay, settings.wellcar_ema_decay) == (0.8, 0)
    assert_same(train(Own, ema_decay=0.8).weights, train().weights)
