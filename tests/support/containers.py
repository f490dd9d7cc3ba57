"""Start the real image as each platform does."""

import json
import shlex
import subprocess
import uuid
from pathlib import Path

from support.jobs import ROOT

ROLE = "arn:aws:iam::123456789012:role/train"
TOY_TASK = ROOT / "tests" / "support" / "image_task.py"
# The number of threads changes the bits.
THREADS = {"OMP_NUM_THREADS": "1"}


def docker(*args, expect=0):
    result = subprocess.run(["docker", *map(str, args)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert expect is None or result.returncode == expect, result.stdout
    return result.stdout


def options(volumes=None, env=None, network="none"):
    """Flags for `docker run`. Unless a test asks for a network of its own, a container has none."""
    mounts = [f"--volume={source}:{target}" for source, target in (volumes or {}).items()]
    return [f"--network={network}", *mounts, *(f"--env={k}={v}" for k, v in {**THREADS, **(env or {})}.items())]


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def open_folder(path):
    """A folder that any user of a container can write to."""
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o777)
    return path


def as_azureml(image, command, workdir, volumes=None, env=None, network="none"):
    """Arguments for `docker run`: a shell command, as uid 9000, with the image's entrypoint and folder ignored."""
    command = command if isinstance(command, str) else shlex.join(command)
    volumes = {open_folder(workdir): "/mnt/azureml/wd", **(volumes or {})}
    env = {"AZUREML_RUN_ID": "loopback-run", **(env or {})}
    started = ["--user=9000", "--workdir=/mnt/azureml/wd", "--entrypoint=/bin/sh"]
    # The umask lets whoever runs the tests delete what uid 9000 leaves.
    return [*options(volumes, env, network), *started, image, "-c", f"umask 0; exec {command}"]


def lay_out_sagemaker(ml, hyperparameters, channels):
    """Write the config files of `/opt/ml` for one host, and make its folders."""
    files = {
        "hyperparameters": hyperparameters,
        "inputdataconfig": {name: {"TrainingInputMode": "File"} for name in channels},
        "resourceconfig": {"current_host": "algo-1", "hosts": ["algo-1"]},
    }
    for folder in ("input/config", "model", "output", "checkpoints", *(f"input/data/{name}" for name in channels)):
        open_folder(Path(ml, folder))
    for name, content in files.items():
        Path(ml, "input", "config", f"{name}.json").write_text(json.dumps(content))


class Container:
    """A container that runs in the background."""

    def __init__(self, *arguments):
        self.name = f"wellcar-test-{uuid.uuid4().hex[:12]}"
        docker("run", "--detach", "--name", self.name, *arguments)

    def log(self):
        return docker("logs", self.name)

    def wait_for(self, text):
        """Return once the log holds `text`, and fail if the container ends first."""
        command = ["docker", "logs", "--follow", self.name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as follower:
            found = any(text in line for line in follower.stdout)
            follower.kill()
        assert found, self.log()

    def exit_code(self):
        return int(docker("wait", self.name))
