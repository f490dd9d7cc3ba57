"""A task of your own, in a project of several files: robust regression on any table of numbers.

python make_data.py && wellcar train --config job.yaml
wellcar predict outputs/latest/model data/validation.csv --keep progression
"""

import numpy as np
import pandas as pd
import torch
from network import build

import wellcar


class RobustRegression(wellcar.Task):
    class Settings(wellcar.Settings):
        width: int = 32

    def prepare(self, train):
        table = read(train)
        features = [name for name in table if name != self.settings.target]
        return {"features": features, "mean": table.mean().to_dict(), "std": table.std().to_dict()}

    def model(self):
        return build(len(self.state["features"]), self.settings.width)

    def dataset(self, channel):
        table = read(channel)
        return wellcar.Arrays({"x": self.inputs(table), "y": table[self.settings.target].to_numpy(np.float32)})

    def loss(self, model, batch):
        output = self.forward(model, batch["x"])
        return wellcar.Loss(torch.nn.functional.huber_loss(output, batch["y"]), output=output, target=batch["y"])

    def metrics(self):
        return {"mae": lambda output, target: (output - target).abs().mean()}

    def predict(self, model, rows):
        device = next(model.parameters()).device
        return self.forward(model, torch.as_tensor(self.inputs(rows.to_pandas()), device=device))

    def inputs(self, table):
        mean, std = self.state["mean"], self.state["std"]
        columns = [(table[name].astype(float) - mean[name]) / (std[name] or 1) for name in self.state["features"]]
        return np.stack(columns, axis=1).astype(np.float32)

    def forward(self, model, inputs):
        target = self.settings.target
        return model(inputs) * self.state["std"][target] + self.state["mean"][target]


def read(channel):
    return pd.concat(map(pd.read_csv, channel.files()))
