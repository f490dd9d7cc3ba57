"""A new setting takes no name from a task or a script, and changes no fingerprint."""

import pytest

from support.jobs import read_json, wellcar
from wellcar import Settings
from wellcar.job.code import may_declare
from wellcar.settings.values import validate
from wellcar.staging import resolve as staging
from wellcar.staging.request import read_request
from wellcar.submit.plan import check_settings

TASK = """
import torch, wellcar

class Own(wellcar.Task):
    {settings}

    def model(self):
        return torch.nn.Linear(1, 1)

    def dataset(self, channel):
        return [torch.ones(1)] * 4

    def loss(self, model, batch):
        return model(batch).square().mean()
"""
DECLARED = "class Settings(wellcar.Settings):\n        profile: str = 'small'"


def job(folder, settings=""):
    (folder / "own.py").write_text(TASK.format(settings=settings))
    (folder / "data.txt").write_text("unread")
    return {
        "task": f"{folder}/own.py:Own",
        "train": folder / "data.txt",
        "trackers": "none",
        "output_dir": folder / "out",
    }


def recipe(folder, **settings):
    request = read_request([word for name, value in settings.items() for word in (f"--{name}", str(value))], {})
    return staging.build_job(request, staging.fetch_channels(request.sources, folder), folder).identity.settings


def test_a_job_resumes_with_a_profile(tmp_path):
    wellcar(cwd=tmp_path, epochs=1, **job(tmp_path))
    assert "Resumed" in wellcar("--profile", cwd=tmp_path, epochs=3, **job(tmp_path)).stderr
    assert (tmp_path / "out" / "profile.json.gz").exists()


def test_a_tasks_own_profile_stays_its_own(tmp_path):
    settings = job(tmp_path, DECLARED)
    wellcar(cwd=tmp_path, epochs=1, profile="large", **settings)
    assert not (tmp_path / "out" / "profile.json.gz").exists()
    assert read_json(tmp_path / "out" / "model" / "model.json")["settings"]["profile"] == "large"
    assert recipe(tmp_path, profile="large", wellcar_profile=True, **settings) == {"task": "Own", "profile": "large"}
    check_settings({"task": settings["task"], "profile": "large"}, {})


def test_a_scripts_profile_reaches_it_and_counts(tmp_path):
    (tmp_path / "script.py").touch()
    assert recipe(tmp_path, script=tmp_path / "script.py", profile="large")["profile"] == "large"


def test_a_platforms_own_value_of_that_name_is_passed_over():
    assert not validate(Settings, {"profile": "dev"}, optional={"profile"}).wellcar_profile


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "import wellcar, torch, numpy\nclass Own(wellcar.Task): x = numpy.ones\nclass Net(torch.nn.Module): ...",
            False,
        ),
        ("from base import Base\nclass Own(Base): ...  # To do: profile this", False),
        ("import pydantic\nMine = pydantic.create_model('Mine', profile=(str, ''))", True),
        ("from declaring import Base\nclass Own(Base): ...", True),
        ("import installed.tasks\nclass Own(installed.tasks.Base): ...", True),
        ("import wellcar, installed as other\nclass Own(wellcar.Task): Settings = other.Common", True),
        ("from installed import Own", True),
        ("from installed import *", True),
    ],
)
def test_a_name_is_the_tasks_unless_its_code_shows_otherwise(tmp_path, source, expected):
    (tmp_path / "base.py").write_text("import wellcar\nclass Base(wellcar.Task): ...")
    (tmp_path / "declaring.py").write_text(TASK.format(settings=DECLARED))
    (tmp_path / "own.py").write_text(source)
    assert may_declare(tmp_path / "own.py", "Own", "profile") == expected
