"""A task whose loss is about `offset`, so that a sweep's outcome is known. It writes what it does to a diary."""

import ctypes
import time
from pathlib import Path

import torch
from torch import nn

import wellcar

DIVERGES, CRASHES = 99, 98


class Bowl(wellcar.Task):
    class Settings(wellcar.Settings):
        offset: float = 0
        rows: int = 6

    def note(self, what):
        with open(self.channels["train"].path.with_name("diary"), "a") as file:
            file.write(f"{what}\n")

    def prepare(self, train):
        self.note("prepare")
        return {"rows": self.settings.rows}

    def defaults(self):
        return {"batch_size": 2, "lr": 0.01}

    def datasets(self):
        rows = torch.ones(self.state["rows"], 1)
        return {"train": list(rows), "validation": list(rows[:2])}

    def model(self):
        self.note(f"start {self.settings.offset:g}")
        self.steps = 0
        return nn.Linear(1, 1)

    def loss(self, model, batch):
        offset = self.settings.offset
        if offset == CRASHES:
            ctypes.string_at(0)
        if model.training:
            self.steps += 1
            self.note(f"step {offset:g}")
            self.wait_at_the_gate(self.channels["train"].path.with_name("gate"))
        return torch.sigmoid(model(batch)).mean() / 2 + (float("nan") if offset == DIVERGES else offset)

    def wait_at_the_gate(self, gate):
        """The file `gate` holds the number of the trial that waits in its third step, for as long as it is there."""
        starts = Path(gate.with_name("diary")).read_text().count("start")
        if self.steps == 3 and gate.exists() and int(gate.read_text()) == starts:
            self.note("waiting")
            while gate.exists():
                time.sleep(0.05)
