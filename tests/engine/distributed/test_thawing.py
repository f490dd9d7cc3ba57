"""An average of the weights, and what a callback has changed, on several ranks."""

import shutil

import pytest
from safetensors.torch import load_file

from support import thawing
from support.jobs import assert_same_weights, weights, wellcar

JOB = {"task": f"{thawing.__file__}:Thawing", "train": __file__, "trackers": "none", "lr": 0.05, "warmup": 10}
JOB |= {"ema_decay": 0.7, "epochs": 3, "checkpoint_every": 6, "keep_checkpoints": 9}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_both_resume_exactly(tmp_path, strategy):
    ranks = {"processes": 2, "strategy": strategy}
    wellcar(cwd=tmp_path, output_dir="whole", **JOB, **ranks)
    (store,) = shutil.copytree(tmp_path / "whole/checkpoints", tmp_path / "resumed/checkpoints").iterdir()
    for file in [*store.glob("*-000000012-*"), *store.glob("journal-*")]:
        file.unlink()
    earlier = load_file(min(store.glob("step-*.safetensors"), key=lambda file: len(file.name)))
    assert len(earlier["average/weights/0.weight"]) == (5 if strategy == "fsdp" else 9)
    if strategy == "fsdp":
        shutil.copytree(tmp_path / "resumed", tmp_path / "alone")
        wellcar(cwd=tmp_path, output_dir="alone", **JOB | {"epochs": 2, "max_steps": 6}, processes=1)
    log = wellcar(cwd=tmp_path, output_dir="resumed", **JOB, **ranks).stderr
    assert "Resumed from the checkpoint at step 6" in log and "Warning" not in log
    assert_same_weights(tmp_path / "resumed/model", tmp_path / "whole/model")
    if strategy == "fsdp":
        saved = weights(tmp_path / "alone/model")
        assert_same_weights({"0.weight": saved["0.weight"][:5]}, {"0.weight": earlier["average/weights/0.weight"]})
