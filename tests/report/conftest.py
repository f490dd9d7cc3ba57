import json

import pytest

from wellcar.journal.writer import Journal


@pytest.fixture
def write_run():
    """Ten steps an epoch, and a line in the journal for each."""

    def write_run(output, *, name="job", params=None, accuracy=0.9, epochs=(1, 2, 3), status="finished", message=""):
        output.mkdir(parents=True, exist_ok=True)
        journal = Journal(output / "journal.jsonl")
        journal.append("start", run=output.name, name=name, platform="local")
        journal.append("params", values={"lr": 0.001, "output_dir": str(output), **(params or {})})
        journal.append("tags", values={"device": "cpu"})
        for epoch in epochs:
            if epoch == epochs[0]:
                journal.append("begin", step=epoch * 10 - 10, monitor="val_accuracy", mode="max")
            for step in range(epoch * 10 - 9, epoch * 10 + 1):
                journal.append("metrics", step=step, scope="step", values={"batch_loss": 1 / step, "lr": 0.001})
            values = {"loss": 1 / epoch, "val_loss": 2 / epoch, "val_accuracy": accuracy, "samples_per_sec": 1e4}
            seconds = {"data": 1000, "compute": 3000}
            journal.append("metrics", step=epoch * 10, scope="epoch", epoch=epoch, values=values, seconds=seconds)
        if status == "finished":
            (output / "metrics.json").write_text(json.dumps({"val_accuracy": accuracy, "val_baseline_accuracy": 0.5}))
        if status:
            journal.append("status", status=status, message=message)
        return journal

    return write_run
