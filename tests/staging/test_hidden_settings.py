"""A setting whose name looks secret reaches no file. If it changes, the old result never comes back in silence."""

import shutil
from pathlib import Path

import pytest
import torch

from support.jobs import read_json, weights, wellcar
from support.toy import TASK
from wellcar.base import secrets
from wellcar.staging.request import read_request
from wellcar.staging.resolve import resolve

STORED = Path(__file__).parents[1] / "released" / "own-task"
MACHINE_MADE = "sk-4fJ9x0QpL2mZ8vB7nT5wK1"


@pytest.fixture
def fingerprint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(secrets, "_known", {})
    Path("train.py").touch()

    def fingerprint(*words):
        identity = resolve(
            read_request(words if "--script" in words else ["--task", TASK, *words], {}), tmp_path
        ).identity
        return identity.fingerprint, identity.to_json()

    return fingerprint


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        (["--loss_key"], "mse_loss", "l1_loss"),
        (["--session_key"], "user_id", "visit_id"),
        (["--dataset_key"], "runs/2024-01-05/train_v2.parquet", "runs/2024-01-06/train_v2.parquet"),
        (["--class_token"], "[CLS]", "<s>"),
        (["--n_pass"], "2", "3"),
        (["--two_pass"], "true", "false"),
        (["--head"], '{"loss_key": "mse_loss"}', '{"loss_key": "l1_loss"}'),
        (["--tokenizer_args"], "eos_token=</s>", "eos_token=<end>"),
        (["--script", "train.py", "--time_key"], "created", "updated"),
        (["--script", "train.py", "--", "--time_key"], "created", "updated"),
    ],
)
def test_an_ordinary_value_under_such_a_name_makes_another_job(fingerprint, words, first, second):
    (one, text), (other, _) = fingerprint(*words, first), fingerprint(*words, second)
    assert other != one == fingerprint(*words, first)[0]
    assert len(first) < 5 or first not in text


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("hf_token", "first-one", "second-one"),
        ("db_pass", "swordfish", "hunter2"),
        ("vendor_key", MACHINE_MADE, MACHINE_MADE.replace("4", "5")),
        ("storage_key", "Eby8vdM0/xNOcqFlq+UwJPLlmEtl==", "K1SZFPTO/tr8KBHBeksoGMGw+Ab3=="),
        ("vendor_token", "3f2a9c1e-7b4d-4e8a-9c2f-1d6b5a7e8c90", "6c1d8e2b-5a3f-4b7c-8d1e-2f9a4c6b7d05"),
        ("index", "https://host/x?access_token=first", "https://host/x?access_token=second"),
    ],
)
def test_a_credential_can_be_replaced_leaves_no_trace_and_is_named(fingerprint, capsys, name, first, second):
    assert fingerprint(f"--{name}", first) == fingerprint(f"--{name}", second)
    assert "withheld" not in fingerprint(f"--{name}", first)[1]
    assert f"The secret in {name} is no part of the fingerprint" in capsys.readouterr().err


def test_another_loss_key_trains_another_model_and_is_written_nowhere(tmp_path):
    job = shutil.copytree(STORED, tmp_path / "job")
    found = {}
    for key in ("huber_loss", "l1_loss"):
        result = wellcar("job.yaml", cwd=job, output_dir="out", loss_key=key)
        found[key] = weights(job / "out" / "model")["weight"]
    assert "This is a new job, so it starts fresh: loss_key differs" in result.stderr
    assert not torch.equal(*found.values())
    assert not [file for file in (job / "out").rglob("*") if file.is_file() and b"huber_loss" in file.read_bytes()]


def test_a_released_job_keeps_its_fingerprint_and_from_then_on_a_change_is_noticed(tmp_path):
    job = shutil.copytree(STORED, tmp_path / "job")
    (stored,) = (job / "run" / "checkpoints").iterdir()
    assert "kept no trace of loss_key" in wellcar("job.yaml", cwd=job, output_dir="run").stderr
    again = wellcar("job.yaml", cwd=job, output_dir="run").stderr
    assert "training had finished" in again and "no trace" not in again
    assert list(stored.parent.iterdir()) == [stored]
    assert "Resumed" not in wellcar("job.yaml", cwd=job, output_dir="run", loss_key="l1_loss").stderr
    (job / "job.yaml").write_text((job / "job.yaml").read_text().replace("loss_key: mse_loss", ""))
    assert "trained with a value for loss_key" in wellcar("job.yaml", cwd=job, output_dir="run", expect=2).stderr


def test_a_job_that_left_the_setting_out_is_not_taken_for_one_that_gives_it(tmp_path):
    job = shutil.copytree(STORED, tmp_path / "job")
    (job / "job.yaml").write_text((job / "job.yaml").read_text().replace("loss_key: mse_loss", ""))
    wellcar("job.yaml", cwd=job, output_dir="out")
    assert "Resumed" not in wellcar("job.yaml", cwd=job, output_dir="out", loss_key="l1_loss").stderr


def test_a_value_that_names_a_metric_does_not_hide_that_metric(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nprint(sys.argv[1:])\nprint('## val_loss ##: 0.5')")
    result = wellcar(script="train.py", score_key="val_loss", output_dir="out", trackers="none", cwd=tmp_path)
    assert result.stdout.splitlines() == ["['--score_key', '[hidden]']", "## val_loss ##: 0.5"]
    assert read_json(tmp_path / "out" / "metrics.json") == {"val_loss": 0.5}


def test_a_scripts_name_counts_as_it_is_whatever_else_is_hidden(fingerprint):
    assert '"script": "train.py"' in fingerprint("--script", "train.py", "--data_key", "train")[1]


def test_a_released_job_that_is_no_longer_given_a_hidden_setting_warns(tmp_path):
    job = shutil.copytree(STORED, tmp_path / "job")
    (job / "job.yaml").write_text((job / "job.yaml").read_text().replace("loss_key: mse_loss", ""))
    assert "begun with a value for loss_key" in wellcar("job.yaml", cwd=job, output_dir="run").stderr
