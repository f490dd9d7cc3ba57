"""`ema_decay`: the average of the weights is what is evaluated, kept and saved."""

import pytest
import torch

import wellcar
from support.callbacks import StopAt, with_callback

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
