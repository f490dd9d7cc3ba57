"""A job without the training: it writes a journal as the loop does, and runs the real relay."""

import json
import time
import uuid

from wellcar.journal.events import FILE_NAME, FORMAT_VERSION
from wellcar.journal.facts import Facts
from wellcar.journal.writer import Journal, event
from wellcar.settings.schema import Settings
from wellcar.settings.values import validate
from wellcar.tracking.relay.plan import plan_tracking
from wellcar.tracking.relay.receipt import read_receipt
from wellcar.tracking.relay.relay import Relay

PATIENT = 240


class Attempt:
    """One start of a job. `after` is the attempt that it continues, and `history` what that one's checkpoints kept."""

    def __init__(self, output, *, after=None, history=None, offered=(), trial=False, store=None, live=None, **values):
        output.mkdir(parents=True, exist_ok=True)
        self.output, self.journal = output, Journal(output / FILE_NAME)
        self.run = after.run if after else str(uuid.uuid4())
        if history is not None:
            self.journal.path.write_bytes(history)
        self.settings = validate(Settings, values)
        self.plan = plan_tracking(self.settings, offered=offered, trial=trial, output=output, store=store or output)
        time.sleep(0.002)  # Two starts never share a millisecond.
        about = {"run": self.run, "attempt": 2 if after else 1, "name": self.settings.run_name or "job"}
        self.journal.append("start", format_version=FORMAT_VERSION, platform="local", tracking=self.plan, **about)
        self.relay = Relay(self.journal.path, self.plan, self.settings, live)

    def append(self, kind, **fields):
        self.journal.append(kind, **fields)

    def restart(self):
        """As the supervisor starts the workers again: the relay goes on."""
        time.sleep(0.002)
        start = Facts().read(self.journal.path).starts[-1]
        fields = {name: value for name, value in start.items() if name not in ("kind", "time")}
        self.append("start", **fields | {"attempt": start["attempt"] + 1, "restart": "Rank 1 was killed."})

    def steps(self, first, last, names=("batch_loss",)):
        """Each name's value at step n is 1 / n."""
        steps = range(first, last + 1)
        self.journal.extend(event("metrics", step=n, scope="step", values=dict.fromkeys(names, 1 / n)) for n in steps)

    def file(self, name, content, role="file"):
        (self.output / name).write_text(content)
        self.journal.artifact(self.output / name, role)

    def model(self, weights="weights", complete=True):
        folder = self.output / "model"
        folder.mkdir(exist_ok=True)
        (folder / "model.pth").write_text(weights)
        (folder / "model.json").write_text(json.dumps({"complete": complete}))
        self.journal.artifact(folder, "model")

    def checkpoint(self):
        return self.journal.path.read_bytes()

    def receipt(self, tracker="mlflow"):
        return read_receipt(self.output, tracker)

    def end(self, status="finished", message="", seconds=PATIENT):
        """Whether everything was delivered."""
        self.append("status", status=status, message=message)
        return self.relay.finish(seconds)

    def kill(self):
        self.relay.finish(0)


def each_once(first, last):
    return [(step, 1 / step) for step in range(first, last + 1)]
