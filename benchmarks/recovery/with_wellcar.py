"""The job as a Task."""

import time
from typing import Any

import torch
from workload import network, note_step, samples

import wellcar


class Job(wellcar.Task):
    began = 0.0

    def model(self) -> torch.nn.Module:
        return network()

    def dataset(self, channel: wellcar.Channel) -> Any:
        return samples()

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        self.began = time.time()
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    def callbacks(self) -> list[wellcar.Callback]:
        return [Noting(self)]


class Noting(wellcar.Callback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def on_step(self, run: wellcar.Run) -> None:
        note_step(run.step, self.job.began)
