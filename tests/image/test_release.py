"""The buildspec's own commands, with the real AWS CLI, against moto and a registry on loopback."""

import base64
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import bcrypt
import boto3
import pytest
import requests
import yaml
from moto.server import ThreadedMotoServer

import wellcar
from support.containers import docker
from support.jobs import ROOT, free_port, wait_until

COMMIT = "0123456789abcdef0123456789abcdef01234567"
# Compressing the dependencies' layers takes minutes, so the registry keeps them from one run to the next.
STORAGE = Path(tempfile.gettempdir()) / f"wellcar-test-registry-{os.getuid()}"


@pytest.fixture
def aws():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def registry(registry_program, aws, tmp_path):
    """The address of a registry with no tags, and the only login that it accepts: the one ECR's stand-in gives."""
    token = boto3.client("ecr", endpoint_url=aws).get_authorization_token()["authorizationData"][0]
    user, password = base64.b64decode(token["authorizationToken"]).decode().split(":")
    (tmp_path / "htpasswd").write_text(f"{user}:{bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()}\n")
    shutil.rmtree(STORAGE / "docker/registry/v2/repositories/wellcar/_manifests", ignore_errors=True)
    port = free_port()
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(STORAGE)}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}},
    }
    (tmp_path / "registry.yaml").write_text(yaml.safe_dump(config))
    with open(tmp_path / "registry.log", "w") as log:
        server = subprocess.Popen([registry_program, "serve", tmp_path / "registry.yaml"], stdout=log, stderr=log)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(listening)
    yield f"127.0.0.1:{port}", (user, password)
    server.terminate()
    server.wait()
    for tag in (COMMIT[:12], wellcar.__version__):
        docker("rmi", "--no-prune", f"127.0.0.1:{port}/wellcar:{tag}", expect=None)


@pytest.fixture
def codebuild(clients, aws, registry, tmp_path):
    """Run the phases as CodeBuild does: in order, and no further than the first command that fails."""

    def codebuild(source):
        phases = yaml.safe_load((source / "buildspec.yml").read_text())["phases"]
        assert "post_build" not in phases, "CodeBuild runs that phase after a failure too"
        env = {
            "BASE_IMAGE": "standin",
            **os.environ,
            "PATH": f"{clients}:{os.environ['PATH']}",
            "AWS_ENDPOINT_URL": aws,
            "DOCKER_CONFIG": str(tmp_path / "docker"),
            "REPOSITORY_URI": f"{registry[0]}/wellcar",
            "CODEBUILD_RESOLVED_SOURCE_VERSION": COMMIT,
        }
        script = "\n".join(command for phase in phases.values() for command in phase["commands"])
        result = subprocess.run(["sh", "-ec", script], cwd=source, env=env, capture_output=True, text=True)
        answer = requests.get(f"http://{registry[0]}/v2/wellcar/tags/list", auth=registry[1], timeout=120)
        assert answer.status_code in (200, 404)
        return result, set(answer.json().get("tags") or ())

    return codebuild


def test_an_image_that_trains_is_pushed_under_its_commit_and_its_version(codebuild):
    result, tags = codebuild(ROOT)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    assert "## val_accuracy ##" in result.stdout
    assert tags == {COMMIT[:12], wellcar.__version__}


def test_an_image_that_does_not_train_is_not_pushed(codebuild, tmp_path):
    source = tmp_path / "source"
    for folder in ("container", "train"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, source)
    (source / "entrypoint.py").write_text("print('a success that it did not have')\n")
    result, tags = codebuild(source)
    assert result.returncode != 0
    assert "saved no model" in result.stderr
    assert tags == set()
