"""The toy task with faults that come back when a step is taken again, as those of real data do."""

import math

import torch

import wellcar

try:
    from support.tagger import Tagger
except ModuleNotFoundError:  # As a job's task, this file has its own folder on the path.
    from tagger import Tagger


class Unstable(Tagger):
    class Settings(Tagger.Settings):
        bad_losses: tuple[int, ...] = ()
        bad_gradient: int = 0
        harmful: int = 0
        """After this step, if it is taken, the losses from `shows_at` on are NaN."""
        shows_at: int = 0
        too_fast_at: int = 0
        """This step's loss is NaN unless the optimizer's rate is below 0.01."""

    def model(self):
        model = super().model()
        model.register_buffer("harm", torch.zeros(()))
        return model

    def callbacks(self):
        return [Watch(self)]

    def loss(self, model, batch):
        loss, settings = super().loss(model, batch), self.settings
        if not model.training or not hasattr(self, "run"):
            return loss
        step = self.run.step + 1
        too_fast = step == settings.too_fast_at and self.run.optimizer.param_groups[0]["lr"] >= 0.01
        if step in settings.bad_losses or too_fast or (model.harm and step >= settings.shows_at):
            return loss._replace(value=loss.value * math.nan)
        if step == settings.bad_gradient:
            return loss._replace(value=loss.value + (loss.value * 0).sqrt())
        if step == settings.harmful:
            model.harm.fill_(1)
        return loss


class Watch(wellcar.Callback):
    def __init__(self, task):
        self.task = task

    def on_start(self, run):
        self.task.run = run
