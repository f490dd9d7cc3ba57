import os
import signal

import torch
from torch import nn

import wellcar


class Line(wellcar.Task):
    class Settings(wellcar.Settings):
        loss_key: str = "smooth_l1_loss"

    def defaults(self):
        return {"batch_size": int(os.environ.get("DEFAULT_BATCH_SIZE", 2)), "epochs": 3, "schedule": "cosine"}

    def dataset(self, channel):
        return [torch.tensor([float(x), 2.0 * float(x) + 1]) for x in channel.path.read_text().split()]

    def model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch):
        return getattr(nn.functional, self.settings.loss_key)(model(batch[:, :1]), batch[:, 1:])

    def callbacks(self):
        return [Counter()]

    def predict(self, model, rows):
        return model(torch.tensor([[float(x)] for x in rows["x"].to_pylist()]))[:, 0]


class Counter(wellcar.Callback):
    steps = 0

    def on_step(self, run):
        self.steps += 1
        assert self.steps == run.step
        if os.environ.get("STOP_AT") == str(run.step):
            os.kill(os.getpid(), signal.SIGTERM)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
