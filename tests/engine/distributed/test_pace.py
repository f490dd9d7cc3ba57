"""A rank that is really slow is named, and one that only has more to do is not."""

import html

import pytest

from support import gpus
from support.jobs import wellcar
from support.scripts import QUIET, write
from wellcar.engine.distributed.pace import Work, slower_than_the_rest, usual
from wellcar.journal.reader import history

UNEVEN = """
import os, time, torch, wellcar
from torch import nn

RANK = int(os.environ["RANK"])
LAST = int(os.environ["WORLD_SIZE"]) - 1

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.08 if RANK == 1 else 0.002)
        return torch.ones(2)

class Block(nn.Sequential):
    def forward(self, rows):
        time.sleep(0.04 if RANK == LAST else 0.002)
        return super().forward(rows)

class Duties(wellcar.Callback):
    def on_step(self, run):
        time.sleep(0.05 * (RANK == 0))

class Uneven(wellcar.Task):
    def model(self):
        return nn.Sequential(Block(nn.Linear(2, 2)), Block(nn.Linear(2, 2)))

    def datasets(self):
        return {"train": Rows()}

    def loss(self, model, batch):
        return model(batch).square().mean()

    def callbacks(self):
        return [Duties()]
"""


@pytest.mark.parametrize(("ranks", "strategy", "on_gpus"), [(3, "ddp", False), (2, "fsdp", True)])
def test_ranks_that_load_or_compute_slowly_are_named_once_within_the_first_epoch(tmp_path, ranks, strategy, on_gpus):
    write(tmp_path, {"uneven.py": UNEVEN, "unread.txt": "1"})
    job = {"task": "uneven.py:Uneven", "train": "unread.txt", "processes": ranks, "strategy": strategy, "workers": 0}
    env = gpus.pretend(ranks, tmp_path / "gpu") if on_gpus else {}
    # A step takes 80 ms at least, or 160 ms where one rank has both faults. That is time for two rounds of 3 s.
    steps = 16 + 2 * (37 if ranks == 3 else 18)
    log = wellcar(*QUIET, cwd=tmp_path, env=env, batch_size=ranks + 1, max_steps=steps, **job).stderr
    events = list(history(tmp_path / "out" / "journal.jsonl"))
    found = [item for item in events if item["kind"] == "slow_rank"]
    assert sorted((item["rank"], item["part"]) for item in found) == sorted([(1, "data"), (ranks - 1, "compute")])
    assert all(item["seconds"] >= 0.08 > 2 * item["others"] for item in found)
    messages, page = [item["message"] for item in found], html.unescape((tmp_path / "out" / "report.html").read_text())
    assert [page.count(message) for message in messages] == [1, 1]
    assert [log.count(f"Warning: {message}") for message in messages] == [1, 1]
    assert any(text.startswith("Rank 1 holds up the others") and "to load a batch" in text for text in messages)
    if on_gpus:
        assert not [wait for wait in gpus.events(tmp_path / "gpu", "wait") if "pace.py" in str(wait)]


EVEN = [Work(step=0.1, data=0.01, compute=0.03, samples=2)] * 16


@pytest.mark.parametrize(
    ("steps", "slow"),
    [
        pytest.param([Work(9, 3, 3, 2)] * 2 + EVEN[2:], [], id="two bad moments"),
        pytest.param([Work(0.1, 0.025, 0.07, 4)] * 16, [], id="twice the samples"),
        pytest.param([Work(1, 0.05, 0.03, 2)] * 16, [], id="little beside the step"),
        pytest.param([Work(0.1, 0.01, 0.05, 2)] * 16, [], id="a little slower"),
        pytest.param([Work(0.1, 0.01, 0.07, 2)] * 16, ["compute"], id="much slower"),
        pytest.param([Work(0.5, 0.4, 0.03, 2), *EVEN[:3]] * 4, ["data"], id="every fourth batch is late"),
    ],
)
def test_what_counts_as_slow(steps, slow):
    assert list(slower_than_the_rest([usual(steps), usual(EVEN), usual(EVEN)], 2)) == [(0, part) for part in slow]
