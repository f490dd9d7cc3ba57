"""The package as users get it, and the locks that the image and the tests are built from."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from sklearn.datasets import load_iris

from support.jobs import ROOT, metric_lines


def run(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a clone would hold, were the work in this checkout committed."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "train", folder / "train")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "--message=Snapshot", cwd=folder)
    return folder


def from_a_wheel(repository, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=repository)
    return next(tmp_path.glob("*.whl"))


def from_git(repository, tmp_path):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_an_installed_copy_trains_beside_the_users_own_train_py(source, repository, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    # The dependencies are borrowed. A path in a .pth file does not bring along our editable install's own .pth file.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, source(repository, tmp_path))

    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").write_text("raise SystemExit('the user\\'s train.py was imported')\n")
    load_iris(as_frame=True).frame.to_csv(project / "iris.csv", index=False)
    assert run(python, "-c", "import wellcar; print(wellcar.__file__)", cwd=project).startswith(str(packages))
    settings = ("--train=iris.csv", "--target=target", "--epochs=2", "--trackers=none")
    log = run(environment / "bin" / "wellcar", "train", *settings, cwd=project)

    assert len(metric_lines(log)["val_accuracy"]) == 2
    for name in ("model/model.pth", "report.html"):
        assert (project / "outputs" / "latest" / name).is_file()


def pins(lock):
    lines = (ROOT / lock).read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {(pin.name, str(pin.specifier).removeprefix("==")) for pin in requirements}


def test_the_image_gets_the_versions_that_are_tested():
    assert pins("requirements.txt") <= pins("requirements-dev.txt"), "run `make lock`"


def test_the_locks_meet_what_pyproject_asks_for():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = pyproject["project"]["optional-dependencies"]
    in_image = [line for extra in Requirement(extras["all"][0]).extras for line in extras[extra]]
    asked = {
        "requirements.txt": pyproject["project"]["dependencies"] + in_image,
        "requirements-dev.txt": extras["submit"] + pyproject["dependency-groups"]["dev"],
    }
    for lock, lines in asked.items():
        pinned = pins(lock)
        for wanted in map(Requirement, lines):
            versions = [version for name, version in pinned if name == canonicalize_name(wanted.name)]
            assert versions and all(version in wanted.specifier for version in versions), f"{wanted}: run `make lock`"
