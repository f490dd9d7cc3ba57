"""Write what a run leaves: the model folder, metrics.json and the model's summary."""

import json
from pathlib import Path

from torch import nn

from wellcar.engine.session import Result
from wellcar.engine.summary import summarize
from wellcar.engine.task import Task
from wellcar.job import console
from wellcar.journal.writer import Journal
from wellcar.model.folder import write_model


def write_summary(journal: Journal, model: nn.Module) -> None:
    path = journal.path.with_name("model_summary.txt")
    path.write_text(summarize(model), encoding="utf-8")
    journal.artifact(path)


def write_outputs(result: Result, task: Task, model: nn.Module, folder: Path | None, journal: Journal | None) -> None:
    if folder:
        write_model(folder, task, model, result.weights, result.metrics, result.complete)
        if not result.complete:
            console.say(f"The model so far is in {folder}, marked incomplete.")
    if journal:
        path = journal.path.with_name("metrics.json")
        path.write_text(json.dumps(result.metrics, indent=1) + "\n")
        journal.artifact(path)
        if folder:
            journal.artifact(folder, "model")
