"""The MLP under other trainers: `python peers.py NAME default|tuned`.

By default each gets a DataLoader and a plain Adam, as in its own first tutorial, and no tracker. Tuned, each gets the
hand-written loop's index batches and fused Adam, with whatever else it does in a step switched off.
"""

import os
import sys
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import workloads
from stopwatch import steps


def ignite(tuned: bool) -> None:
    from ignite.engine import Engine, Events, create_supervised_trainer

    model = workloads.mlp()
    optimizer, batches = workloads.adam(model, tuned), workloads.loader(tuned)

    def step(_engine: Engine, batch: Any) -> None:
        optimizer.zero_grad()
        cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    trainer = Engine(step) if tuned else create_supervised_trainer(model, optimizer, cross_entropy)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=steps()), trainer.terminate)
    trainer.run(batches, max_epochs=steps())


def fabric(tuned: bool) -> None:
    from lightning.fabric import Fabric

    driver = Fabric(accelerator="cpu")
    driver.launch()
    model = workloads.mlp()
    model, optimizer = driver.setup(model, workloads.adam(model, tuned))
    batches = workloads.loader(tuned)
    for features, target in workloads.endless(batches if tuned else driver.setup_dataloaders(batches)):
        optimizer.zero_grad()
        driver.backward(cross_entropy(model(features), target))
        optimizer.step()


def accelerate(tuned: bool) -> None:
    from accelerate import Accelerator

    driver, model, batches = Accelerator(cpu=True), workloads.mlp(), workloads.loader(tuned)
    model, optimizer = driver.prepare(model, workloads.adam(model, tuned))
    for features, target in workloads.endless(batches if tuned else driver.prepare(batches)):
        optimizer.zero_grad()
        driver.backward(cross_entropy(model(features), target))
        optimizer.step()


class _WithLoss(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = workloads.mlp()

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": cross_entropy(self.network(features), labels)}


class _Named(workloads.IndexBatches):
    def __iter__(self) -> Any:
        return ({"features": features, "labels": labels} for features, labels in super().__iter__())


def transformers(tuned: bool) -> None:
    from transformers import Trainer, TrainingArguments

    features, labels = workloads.fashion()

    class Tuned(Trainer):
        def get_train_dataloader(self) -> Any:
            return _Named(features, labels)

        def floating_point_ops(self, inputs: Any) -> int:
            return 0

    same = {"max_steps": steps(), "per_device_train_batch_size": workloads.BATCH, "max_grad_norm": 0}
    same |= {"lr_scheduler_type": "constant", "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    lean = {"disable_tqdm": True, "logging_strategy": "no", "logging_nan_inf_filter": False} if tuned else {}
    model = _WithLoss()
    (Tuned if tuned else Trainer)(
        model,
        TrainingArguments("trainer", **same, **lean),
        train_dataset=torch.utils.data.StackDataset(features=features, labels=labels),
        # Its own default is the fused AdamW.
        optimizers=(workloads.adam(model, tuned=True), None),
    ).train()


def lightning(tuned: bool) -> None:
    """Given MLFLOW_TRACKING_URI, it logs every step there."""
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import MLFlowLogger

    uri = os.environ.get("MLFLOW_TRACKING_URI")

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = workloads.mlp()

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = cross_entropy(self.network(batch[0]), batch[1])
            if uri:
                self.log("batch_loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return workloads.adam(self, tuned)

    logging = {"logger": MLFlowLogger(tracking_uri=uri), "log_every_n_steps": 1} if uri else {"logger": False}
    options = {"barebones": True} if tuned else logging
    Trainer(accelerator="cpu", max_steps=steps(), **options).fit(Module(), workloads.loader(tuned))


if __name__ == "__main__":
    peer = {peer.__name__: peer for peer in (ignite, fabric, accelerate, transformers, lightning)}[sys.argv[1]]
    peer(sys.argv[2] == "tuned")
