"""No step makes the host wait for the device. On the CPU, that is: no step reads a tensor's values."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import wellcar
from support.media import prepared
from support.own_steps import Clipping, trained
from wellcar.engine import meter
from wellcar.engine.distributed.world import World
from wellcar.engine.session import RunIO
from wellcar.worker.assembly import assemble


class Reads:
    """Lists the operations that read a value, or whose result's shape depends on one."""

    def __init__(self):
        found = self.found = []

        class Operators(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.__name__.split(".")[0]
                masked = name == "index" and any(item is not None and item.dtype == torch.bool for item in args[1])
                if masked or name in ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"):
                    found.append(name)
                return func(*args, **(kwargs or {}))

        class Methods(TorchFunctionMode):
            """These reach no operator when the tensor is on the CPU already."""

            def __torch_function__(self, func, types, args=(), kwargs=None):
                if getattr(func, "__name__", "") in ("tolist", "numpy", "cpu"):
                    found.append(func.__name__)
                return func(*args, **(kwargs or {}))

        self._modes = [Operators(), Methods()]

    def __enter__(self):
        for mode in self._modes:
            mode.__enter__()
        return self.found

    def __exit__(self, *error):
        for mode in reversed(self._modes):
            mode.__exit__(*error)


class SecondToFifthStep(wellcar.Callback):
    """All that the loop does in them: batches, schedule, meter, heartbeat and the vote on stopping."""

    def __init__(self):
        self.reads = Reads()

    def on_step(self, run):
        if run.step == 1:
            self.reads.__enter__()
        elif run.step == 5:
            self.reads.__exit__(None, None, None)


@pytest.fixture(autouse=True)
def no_flush(monkeypatch):
    monkeypatch.setattr(meter, "_FLUSH_SECONDS", 600)


def test_each_kind_of_read_is_seen():
    values = torch.ones(2)
    with Reads() as found:
        bool(values[0]), values.tolist(), values[values > 0]
    assert found == ["_local_scalar_dense", "tolist", "index"]


@pytest.mark.parametrize("settings", [{}, {"micro_batch_size": 3, "clip_norm": 1}, {"precision": "fp16"}])
def test_a_step_with_a_token_count_reads_nothing(session, settings):
    run = session(dropout=0, **settings)
    share, stepper = next(iter(run.state.batches)), run.state.stepper
    with Reads() as found:
        loss, count = stepper.backward(share)
        stepper.update()
        run.state.meter.add(1, loss, count, share.samples)
    assert found == []


def table(folder):
    (folder / "rows.csv").write_text("a,b,y\n" + "".join(f"{n % 7 or ''},{'xyz'[n % 3]},{n % 2}\n" for n in range(80)))
    return "tabular", folder / "rows.csv", {"target": "y", "class_weight": "balanced"}


def images(folder):
    np.savez(folder / "images.npz", x=np.arange(80 * 64, dtype=np.uint8).reshape(80, 8, 8), y=np.arange(80) % 2)
    return "image", folder / "images.npz", {"augment": "shift,crop,flip,rotate,color,erase"}


@pytest.mark.parametrize("data", [table, images])
def test_the_loop_reads_nothing_between_flushes(tmp_path, data):
    name, path, settings = data(tmp_path)
    task = prepared(name, tmp_path, {"train": path}, batch_size=8, max_steps=6, log_every=1, clip_norm=1, **settings)
    watched = SecondToFifthStep()
    task.callbacks = lambda: [watched]
    run = assemble(task, World(torch.device("cpu")), RunIO(), None)
    run.run(lambda result: None)
    assert (run.state.step, watched.reads.found) == (6, [])


def test_the_library_reads_nothing_between_flushes():
    watched, network = SecondToFifthStep(), torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    batches = [(torch.ones(2, 4), torch.ones(2, 1))] * 6
    trainer = wellcar.Trainer(callbacks=[watched], log_every=1, ema_decay=0.9, warmup=4)
    trainer.run(batches, network, optimizer, torch.nn.MSELoss(), 1)
    assert watched.reads.found == []


def test_an_own_step_reads_nothing_between_flushes():
    class Fused(Clipping):
        def optimizer(self, model):
            return {name: torch.optim.Adam(part.parameters(), fused=True) for name, part in model.items()}

    watched = SecondToFifthStep()
    trained(Fused, callbacks=[watched], batch_size=2, epochs=1, clip_norm=1, precision="fp16")
    assert watched.reads.found == []
