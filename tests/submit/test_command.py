"""`wellcar submit` up to the request. tests/image runs what it asks for."""

import json

import pytest
import yaml

from wellcar import cli, submit
from wellcar.job.arguments import parse_arguments


@pytest.fixture
def dry_run(capsys):
    def dry_run(platform, job_file, *words):
        code = cli.main(["submit", platform, str(job_file), "--dry-run", *words])
        out, err = capsys.readouterr()
        assert code == 0, err
        return json.loads(out)

    return dry_run


def mounts(request):
    return {mount["Source"]: "ro" if mount["ReadOnly"] else "rw" for mount in request["mounts"]}


@pytest.mark.parametrize("platform", submit.PLATFORMS)
def test_a_dry_run_writes_nothing_and_shows_no_secret(platform, write_job, dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setenv("WANDB_API_KEY", "from-the-shell")
    job_file = write_job(settings={"script": "/app/train.py", "hub_token": "it's hidden"})
    job = yaml.safe_load(job_file.read_text())
    job.setdefault(platform, {})["env"] = {"WANDB_API_KEY": None}
    job_file.write_text(yaml.safe_dump(job))
    before = set(tmp_path.rglob("*"))

    shown = json.dumps(dry_run(platform, job_file))

    assert set(tmp_path.rglob("*")) == before
    assert "WANDB_API_KEY" in shown
    assert "hub_token" in shown
    assert "from-the-shell" not in shown
    assert "s hidden" not in shown
    assert "from-the-shell" in json.dumps(submit.request(platform, job_file))


def test_the_command_line_overrides_the_file(job_file, dry_run, tmp_path):
    (tmp_path / "elsewhere" / "other.csv").write_text("age,churned\n1,no\n")
    words = ["--epochs", "3", "--batch-size=8", "--compile", "--train", "other.csv", "--channel", "extra=s3://b/k"]
    request = dry_run("docker", job_file, *words, "--set", "image=mine:1", "--set", "request.cpu_shares=2")
    other = str(tmp_path / "elsewhere" / "other.csv")
    given = parse_arguments(request["command"][1:])
    assert given.values == {"train": other, "target": "churned", "epochs": "3", "batch-size": "8", "compile": True}
    assert given.channels == {"extra": "s3://b/k"}
    assert (request["image"], request["cpu_shares"]) == ("mine:1", 2)
    assert mounts(request) == {other: "ro", str(tmp_path / "elsewhere" / "outputs"): "rw"}


def test_words_after_two_dashes_are_the_scripts(write_job, dry_run):
    job_file = write_job(settings={"script": "train.py"})
    (job_file.parent / "train.py").touch()
    request = dry_run("docker", job_file, "--", "--no-wait", "a b")
    values = parse_arguments(request["command"][1:]).values
    assert json.loads(values["script_args"]) == ["--no-wait", "a b"]
    assert values["script"] == str(job_file.parent / "train.py")
    assert mounts(request)[str(job_file.parent)] == "rw"


def test_docker_gets_all_gpus_and_room_for_batches(job_file, dry_run):
    request = dry_run("docker", job_file, "--set", "gpus=true", "--set", "time_limit=90m")
    assert request["device_requests"] == [{"Count": -1, "Capabilities": [["gpu"]]}]
    assert request["shm_size"] > 256 * 2**20
    assert "5400" in request["entrypoint"]
    assert "device_requests" not in dry_run("docker", job_file, "--set", "gpus=false")


@pytest.mark.parametrize(
    ("platform", "words", "message"),
    [
        ("sagemaker", ["--epoch", "3"], "Did you mean 'epochs'?"),
        ("sagemaker", ["--epoch", "3", "--train", "s3://bucket/data/"], "Did you mean 'epochs'?"),
        ("azureml", ["--lr", "fast"], "Setting lr cannot be 'fast'"),
        ("docker", ["--task", "tabluar"], "Did you mean 'tabular'?"),
        ("docker", ["--task", "gone.py:Task"], "gone.py does not exist"),
        ("docker", ["--train", "gone.csv"], "gone.csv does not exist"),
        ("docker", ["--init_from", "gone"], "gone does not exist"),
        ("docker", ["--train"], "needs a value"),
        ("docker", ["--channel", "code=."], "Rename the channel"),
        ("docker", ["--set", "gpus"], "KEY=VALUE"),
        ("docker", ["--set", "time_limit=soon"], "such as 90m"),
        ("sagemaker", ["--set", "instance_cont=2"], "Did you mean instance_count?"),
        ("sagemaker", ["--set", "output=bucket"], "output"),
        ("sagemaker", ["--set", "output=file:///tmp/out"], "s3"),
        ("sagemaker", ["--set", "instance_type=ml.g5.xlarg"], "ml.g5.xlarge"),
        ("sagemaker", ["--set", "role=train"], "RoleArn"),
        ("sagemaker", ["--set", f"env.LONG={'x' * 513}"], "Environment.LONG: 513 characters, but the limit is 512"),
        ("sagemaker", ["--set", "env.NO-DASH=1"], "NO-DASH"),
        ("sagemaker", ["--set", "request.VpcConfg={}"], "VpcConfg"),
        ("sagemaker", [f"--channel=c{n}=s3://bucket/{n}" for n in range(20)], "21 items, but the limit is 20"),
        ("azureml", ["--set", "request.identity.type=nobody"], "identity"),
    ],
)
def test_a_mistake_is_found_before_anything_is_called(platform, words, message, job_file, capsys):
    assert cli.main(["submit", platform, str(job_file), "--dry-run", *words]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_section_lists_what_it_needs(write_job, capsys):
    assert cli.main(["submit", "sagemaker", str(write_job(sagemaker=None)), "--dry-run"]) == 2
    assert "lacks role, instance_type, output" in capsys.readouterr().err


def test_a_missing_engine_is_named(job_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    assert cli.main(["submit", "docker", str(job_file)]) == 2
    assert "No Docker engine answers" in capsys.readouterr().err
