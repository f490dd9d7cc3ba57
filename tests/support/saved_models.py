"""Model folders, written in this process by the code that a job uses, and commands run on them."""

import io
import shutil
import sys
import tarfile

import pandas as pd

from wellcar.cli import main
from wellcar.engine.task import build_task
from wellcar.job.channel import Channel
from wellcar.model.warm_start import inherited_values, warm_state, warm_weights
from wellcar.model.write import write_model
from wellcar.settings.values import validate
from wellcar.tasks.catalogue import task_class

LINE = """
import pandas as pd
import torch

import wellcar
from line_offset import OFFSET


class Line(wellcar.Task):
    class Settings(wellcar.Settings):
        unit: str = "m"
        api_token: str = ""

    def model(self):
        model = torch.nn.Linear(1, 1)
        model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)})
        return model

    def dataset(self, channel):
        return list(torch.tensor(pd.read_csv(channel.files()[0])[["x", "y"]].to_numpy(), dtype=torch.float32))

    def loss(self, model, batch):
        return (model(batch[:, :1])[:, 0] + OFFSET - batch[:, 1]).square().mean()


class Predicting(Line):
    def predict(self, model, rows):
        x = torch.tensor(rows["x"].to_pylist(), dtype=torch.float32)
        return {"prediction": model(x[:, None])[:, 0] + OFFSET, "unit": [self.settings.unit] * len(x)}


class Signed(Predicting):
    def signature(self):
        return {"x": "double"}, {"prediction": "float", "unit": "string"}
"""


def new_task(name, scratch, train=None, **values):
    kind = task_class(name)
    scratch.mkdir(parents=True, exist_ok=True)
    channels = {"train": Channel("train", train)} if train else {}
    return build_task(kind, validate(kind.Settings, {"task": name, **values}), channels, scratch)


def save_untrained(name, folder, train=None, complete=True, **values):
    task = new_task(name, folder / "scratch", train, **values)
    task.state = task.prepare(task.channels.get("train"))
    task.settings = validate(type(task.settings), {**task.defaults(), "task": name, **values})
    task.datasets()
    model = task.model()
    write_model(folder / "model", task, model, model.state_dict(), {"val_loss": 0.25}, complete)
    return folder / "model"


def warm_start(name, folder, train, scratch, **values):
    """The calls that a worker makes. Returns the task and its weights."""
    source = Channel("init_from", folder)
    task = new_task(name, scratch, train, **inherited_values(source, scratch) | values)
    task.folder = folder
    task.state = warm_state(task, source)
    task.datasets()
    model = task.model()
    warm_weights(model, source, scratch)
    return task, model.state_dict()


def save_line(folder, name="Signed", offset=1, **values):
    """The project is deleted afterwards, so the model has only its own copy."""
    project = folder / "project"
    project.mkdir(parents=True)
    (project / "line.py").write_text(LINE)
    (project / "line_offset.py").write_text(f"OFFSET = {offset}\n")
    sys.modules.pop("line_offset", None)
    model = save_untrained(f"{project}/line.py:{name}", folder, **values)
    shutil.rmtree(project)
    return model


def pack(model, archive):
    """As SageMaker does."""
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(model, ".")
    return archive


def run(capture, *words, expect=0):
    """Run a command in this process. `capture` is pytest's capsys."""
    capture.readouterr()
    code = main([str(word) for word in words])
    printed = capture.readouterr()
    assert code == expect, printed.out + printed.err
    return printed


def frame(text):
    return pd.read_csv(io.StringIO(text), dtype={"bottle": str})


def assert_same_rows(found, expected):
    """A row's last bits depend on how many rows share its batch."""
    assert len(expected)
    found, expected = (pd.DataFrame(rows).reset_index(drop=True) for rows in (found, expected))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)
