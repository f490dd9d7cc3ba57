"""What a release made public keeps working, and what it stored keeps opening.

Add to `public.json` and add stored runs as the product grows. Never remove from them or make them again.
"""

import csv
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import wellcar as package
from support.jobs import metric_lines, read_json, weights, wellcar
from support.toy import points, statuses
from wellcar import submit
from wellcar.cli import COMMANDS
from wellcar.tasks.catalogue import BUILT_IN, settings_class

HERE = Path(__file__).parent


def public_names():
    """Commands, settings, metric lines, and each public function's and method's parameters, and what hooks are given."""
    names = {f"command {name}" for name in COMMANDS}
    names |= {f"metric {item['Name']}" for item in package.metric_definitions()}
    shared = package.Settings.model_fields.keys()
    names |= {f"setting {name}" for name in shared}
    names |= {
        f"setting {task} {name}" for task in BUILT_IN for name in settings_class(task).model_fields.keys() - shared
    }
    for module in (package, submit):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            members = {
                f"{path}.{key}": value for key, value in vars(item).items() if key == "__init__" or key[0] != "_"
            }
            for label, member in {path: item, **members}.items():
                if inspect.isfunction(member):
                    names |= {f"{label}({parameter})" for parameter in inspect.signature(member).parameters}
            names.add(path)
    for kind in (package.Run, package.Point, package.RunInfo):
        members = {*vars(kind), *inspect.get_annotations(kind)} - {"options", "live"}  # For built-in trackers.
        names |= {f"wellcar.{kind.__name__}.{name}" for name in members if name[0] != "_"}
    return names


def test_every_released_name_is_still_there():
    assert set(read_json(HERE / "public.json")) - public_names() == set()


@pytest.fixture
def stored(tmp_path):
    """A tabular job on made-up data after 2 epochs, without the MLflow model's copy of the code."""
    return shutil.copytree(HERE / "format-1", tmp_path / "stored")


def test_a_stored_model_predicts_what_it_did(stored):
    with open(stored / "predictions.csv") as file:
        expected = list(csv.DictReader(file))
    found = package.load(stored / "run" / "model").predict(stored / "data.csv")
    assert list(found["prediction"]) == [row["prediction"] for row in expected]
    assert list(found["probability_yes"]) == pytest.approx(
        [float(row["probability_yes"]) for row in expected], abs=1e-5
    )


def test_a_stored_checkpoint_and_its_journal_go_on(stored):
    before = points(stored / "run")
    (stored / "run" / "journal.jsonl").unlink()
    result = wellcar("train", "job.yaml", cwd=stored, epochs=3)
    assert "after 2 epochs: going on" in result.stderr
    assert len(metric_lines(result.stdout)["loss"]) == 1
    assert before and set(before) < set(points(stored / "run"))
    assert statuses(stored / "run") == ["finished", "finished"]


def test_a_language_model_that_stopped_inside_an_fp16_epoch_goes_on_to_the_stored_weights(tmp_path):
    """Its loss scale had fallen to suit the gradients that split batches had in that release."""
    stored = shutil.copytree(HERE / "stopped-lm", tmp_path / "stored")
    result = wellcar("train", "job.yaml", cwd=stored, epochs=2, output_dir="run")
    assert "Resumed from the checkpoint at step 3," in result.stderr
    expected = torch.load(stored / "after-two-epochs.pth", weights_only=True)
    # Processors round fp16 differently. A step moves a weight by about 0.01.
    differences = [(weights(stored / "run" / "model")[name] - expected[name]).abs().mean() for name in expected]
    assert max(differences) < 5e-4
    assert len(metric_lines(result.stdout)["tokens_per_sec"]) == 1, "the first epoch's tokens were not all counted"


def test_a_lora_job_whose_checkpoint_held_its_base_goes_on_sharded_and_without_it(tmp_path):
    stored = shutil.copytree(HERE / "stopped-lm", tmp_path / "stored", ignore=shutil.ignore_patterns("run"))
    shutil.copytree(HERE / "stopped-lora", stored, dirs_exist_ok=True)
    result = wellcar("train", "job.yaml", cwd=stored, epochs=2, output_dir="run", processes=2, strategy="fsdp")
    assert "after 1 epoch: going on" in result.stderr
    expected = torch.load(stored / "after-two-epochs.pth", weights_only=True)
    torch.testing.assert_close(weights(stored / "run" / "model"), expected, rtol=1e-3, atol=1e-4)
    names = [name for file in stored.glob("run/checkpoints/*/*.safetensors") for name in load_file(file)]
    assert any("lora_A" in name for name in names) and not any("base_layer" in name for name in names)


def test_an_adapter_alone_and_a_checkpoint_of_two_ranks_open(tmp_path):
    """Both have format 2. The job is the one above, and its base is named by a relative path."""
    stored = shutil.copytree(HERE / "stopped-lm", tmp_path / "stored", ignore=shutil.ignore_patterns("run"))
    shutil.copytree(HERE / "sharded-adapter", stored, dirs_exist_ok=True)
    shutil.copy(HERE / "stopped-lora" / "job.yaml", stored)
    network = package.load(stored / "run" / "model", base_model=stored / "tiny").network.state_dict()
    first = torch.load(next(HERE.glob("stopped-lora/run/*/*/*.pt")), weights_only=True)["model"]
    torch.testing.assert_close(dict(network), first, rtol=1e-3, atol=1e-4)
    result = wellcar("train", "job.yaml", cwd=stored, epochs=2, output_dir="run")
    assert "after 1 epoch: going on" in result.stderr
    expected = torch.load(HERE / "stopped-lora" / "after-two-epochs.pth", weights_only=True)
    torch.testing.assert_close(weights(stored / "run" / "model"), expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def own_task(tmp_path):
    """A task in a project's subfolder: its finished model, and the same job stopped inside its second epoch.

    The model is without the copy of wellcar that MLflow falls back on, since an installed one comes first.
    """
    return shutil.copytree(HERE / "own-task", tmp_path / "stored")


@pytest.mark.parametrize("load", ["wellcar.load", "mlflow.pyfunc.load_model"])
def test_a_model_of_a_users_own_task_finds_the_names_that_it_imports(own_task, load):
    program = f"import mlflow, wellcar; print(*{load}('model').predict({{'x': [0.5, -2]}})['prediction'])"
    printed = subprocess.run([sys.executable, "-c", program], cwd=own_task, stdout=subprocess.PIPE, check=True).stdout
    expected = (own_task / "predictions.csv").read_text().split()[1:]
    assert list(map(float, printed.split())) == pytest.approx(list(map(float, expected)))


def test_a_stopped_job_of_a_users_own_task_goes_on_to_the_stored_weights(own_task):
    result = wellcar("train", "job.yaml", cwd=own_task, output_dir="run")
    assert "Resumed from the checkpoint at step 5," in result.stderr
    torch.testing.assert_close(weights(own_task / "run" / "model"), weights(own_task / "model"))


def test_a_job_with_two_optimizers_and_an_average_that_stopped_inside_a_stream_goes_on_to_the_stored_weights(tmp_path):
    stored = shutil.copytree(HERE / "streamed-pair", tmp_path / "stored")
    result = wellcar("train", "job.yaml", cwd=stored, output_dir="run")
    assert "Resumed from the checkpoint at step 8," in result.stderr
    expected = torch.load(stored / "finished.pth", weights_only=True)
    torch.testing.assert_close(weights(stored / "run" / "model"), expected)


def test_a_library_checkpoint_goes_on_to_the_stored_weights(tmp_path):
    stored = shutil.copytree(HERE / "library", tmp_path / "stored")
    result = subprocess.run([sys.executable, "train.py"], cwd=stored, capture_output=True, text=True)
    assert "Resumed from the checkpoint at step 8," in result.stderr
    torch.testing.assert_close(weights(stored / "model"), torch.load(stored / "finished.pth", weights_only=True))
