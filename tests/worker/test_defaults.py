"""A job keeps the defaults that it began with. The stored task takes its default batch size from a variable."""

import shutil
from pathlib import Path

import pytest
import torch
from pydantic import field_validator

from support.jobs import assert_same_weights, weights, wellcar
from support.tagger import Tagger
from wellcar import Settings, Task
from wellcar.engine.batches.dataset import DatasetBatches
from wellcar.engine.distributed.world import World
from wellcar.engine.task import build_task
from wellcar.worker.defaults import settle_defaults

STORED = Path(__file__).parents[1] / "released" / "own-task"
CHANGED = {"DEFAULT_BATCH_SIZE": "4"}


@pytest.fixture
def job(tmp_path):
    return shutil.copytree(STORED, tmp_path / "job")


def test_a_default_that_has_changed_does_not_shift_a_stopped_job(job):
    wellcar("job.yaml", cwd=job, output_dir="whole")
    wellcar("job.yaml", cwd=job, output_dir="out", env={"STOP_AT": "3"}, expect=143, stop_timeout=120)
    for segment in job.glob("out/checkpoints/*/journal-*"):
        segment.unlink()  # The checkpoint alone must do.
    result = wellcar("job.yaml", cwd=job, output_dir="out", env=CHANGED)
    assert "keeps the defaults that it began with: batch_size 2 (now 4)." in result.stderr
    assert_same_weights(job / "out" / "model", job / "whole" / "model")


@pytest.mark.parametrize("where", [{"output_dir": "run"}, {"output_dir": "other", "resume_from": "run"}])
def test_a_released_checkpoint_gets_its_defaults_from_the_journal_beside_it(job, where):
    # As a later release might: another weight decay for every task, and more epochs.
    (job / "later").mkdir()
    (job / "later" / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'wellcar.worker.main' in sys.orig_argv:\n"
        "    from wellcar.worker import defaults\n"
        "    usual, later = defaults.apply_defaults, {'weight_decay': 0.5, 'epochs': 7}\n"
        "    defaults.apply_defaults = lambda task: (usual(task), defaults._replace(task, later))\n"
    )
    result = wellcar("job.yaml", cwd=job, env={**CHANGED, "PYTHONPATH": str(job / "later")}, **where)
    assert all(f"{kept} (now" in result.stderr for kept in ("batch_size 2", "weight_decay 0.0", "epochs 3"))
    torch.testing.assert_close(weights(job / where["output_dir"] / "model"), weights(job / "model"))


def test_secrets_paths_and_what_was_given_are_not_kept(tmp_path):
    class Own(Tagger):
        class Settings(Tagger.Settings):
            hub_token: str = "from-the-code"
            cache: str = ""
            words: tuple[Path, ...] = (tmp_path / "words.txt",)

        def defaults(self):
            return {"cache": str(self.scratch), "lr": 0.5}

    kept = settle_defaults(build_task(Own, Own.Settings(seed=3), {}, tmp_path), 1, None)
    assert kept["lr"] == 0.5
    assert not kept.keys() & {"hub_token", "cache", "words", "seed", "workers", "output_dir"}


@pytest.mark.parametrize(("done", "size", "left"), [(2, 4, 10), (6, 4, 6), (4, 2, 6), (10, 4, 0)])
def test_under_another_batch_size_no_sample_is_skipped(done, size, left):
    def batches(size):
        return DatasetBatches("train", range(10), torch.tensor, Settings(batch_size=size), World(torch.device("cpu")))

    before, after = batches(1), batches(size)
    before.position = done
    after.load_state_dict(before.state_dict())
    assert sum(batch.samples for batch in after) == left


def test_keeping_a_default_runs_no_validator_a_second_time(tmp_path):
    class Own(Task):
        class Settings(Settings):
            share: float = 0
            sizes: tuple[int, ...] = (1,)

            @field_validator("share")
            @classmethod
            def from_percent(cls, value):
                return value / 100

    task = build_task(Own, Own.Settings(share=20), {}, tmp_path)
    settle_defaults(task, 1, {"sizes": [2, 3], "monitor": "val_loss"})
    assert (task.settings.share, task.settings.sizes) == (0.2, (2, 3))
