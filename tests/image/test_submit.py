"""What `wellcar submit` asks of each platform trains in the real image, to the same weights."""

import os
import re
import shutil
import signal

import boto3
import pytest
import yaml
from moto import mock_aws

from support.containers import ROLE, THREADS, TOY_TASK, as_azureml, docker, lay_out_sagemaker, open_folder, options
from support.jobs import assert_same_weights, metric_lines, read_json, start, wait_until, wellcar
from wellcar import submit


@pytest.fixture
def job_file(image, wine, settings, tmp_path):
    job = {
        "image": image,
        "settings": {**settings, "trackers": "none"},
        "channels": {"train": str(wine / "wine.csv")},
        "docker": {"env": THREADS, "gpus": False, "time_limit": "1h", "request": {"network_mode": "none"}},
        "sagemaker": {"role": ROLE, "instance_type": "ml.g5.xlarge", "output": "s3://bucket/runs", "env": THREADS},
        "azureml": {"compute": "gpu-cluster", "env": THREADS},
    }
    path = tmp_path / "job.yaml"
    path.write_text(yaml.safe_dump(job))
    return path


def test_submit_docker_follows_the_log_and_leaves_outputs_that_the_caller_owns(job_file, plain_run, tmp_path):
    result = wellcar("submit", "docker", job_file, cwd=tmp_path)
    assert metric_lines(result.stdout)["loss"] == metric_lines(plain_run[1])["loss"]
    model_dir = tmp_path / "outputs" / "latest" / "model"
    assert_same_weights(model_dir, plain_run[0] / "model")
    assert (model_dir / "model.pth").stat().st_uid == os.getuid()


def test_ctrl_c_stops_the_container_and_saves(job_file, tmp_path):
    shutil.copy(TOY_TASK, tmp_path / "toy.py")
    log = tmp_path / "log"
    overrides = {"task": "toy.py:Toy", "epochs": 100, "output_dir": "out", "stop_timeout": 200, "set": "env.DAWDLE=1"}
    process = start("submit", "docker", job_file, cwd=tmp_path, log=log, **overrides)
    wait_until(lambda: "dawdling" in log.read_text() or process.poll() is not None, seconds=600)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130, log.read_text()
    assert read_json(tmp_path / "out" / "model" / "model.json")["complete"] is False


def test_submit_docker_says_how_to_get_a_missing_image(job_file, tmp_path):
    result = wellcar("submit", "docker", job_file, set="image=never-built", cwd=tmp_path, expect=2)
    assert "make image" in result.stderr


def test_the_sagemaker_request_trains(image, job_file, plain_run, tmp_path):
    ml, too_long = open_folder(tmp_path / "ml"), "x" * 3000
    with mock_aws():
        s3 = boto3.resource("s3")
        s3.create_bucket(Bucket="bucket")
        outcome = submit.run("sagemaker", job_file, settings={"parent_run": too_long})
        made = boto3.client("sagemaker").describe_training_job(TrainingJobName=outcome.name)
        channels = {c["ChannelName"]: c["DataSource"]["S3DataSource"]["S3Uri"] for c in made["InputDataConfig"]}
        lay_out_sagemaker(ml, made["HyperParameters"], channels)
        for name, uri in channels.items():
            prefix = uri.removeprefix("s3://bucket/")
            for item in s3.Bucket("bucket").objects.filter(Prefix=prefix):
                (ml / "input" / "data" / name / item.key.removeprefix(prefix)).write_bytes(item.get()["Body"].read())
    docker("run", "--rm", *options({ml: "/opt/ml"}, {"TRAINING_JOB_NAME": outcome.name}), image, "train")
    assert_same_weights(ml / "model", plain_run[0] / "model")
    assert too_long in next((ml / "output").rglob("*.jsonl")).read_text()


def test_the_azureml_command_job_trains(job_file, plain_run, tmp_path):
    job = submit.command_job(job_file)
    places = {"inputs.train": "/mnt/in put/wine.csv", "outputs.checkpoints": "/mnt/checkpoints"}
    command = re.sub(r"\$\{\{(.+?)\}\}", lambda match: places[match[1]], job.command)
    checkpoints = open_folder(tmp_path / "checkpoints")
    volumes = {job.inputs["train"].path: f"{places['inputs.train']}:ro", checkpoints: places["outputs.checkpoints"]}
    env = {**job.environment_variables, "AZURE_ML_INPUT_train": places["inputs.train"]}
    docker("run", "--rm", *as_azureml(job.environment.image, command, tmp_path / "wd", volumes, env))
    assert_same_weights(tmp_path / "wd" / "outputs" / "model", plain_run[0] / "model")
    assert any(checkpoints.iterdir())


def test_the_script_run_config_trains(job_file, plain_run, tmp_path):
    config = submit.script_run_config(job_file)
    shutil.copytree(config.source_directory, tmp_path / "wd")
    checkpoints = open_folder(tmp_path / "checkpoints")
    env = {**config.run_config.environment_variables, "AZUREML_DATAREFERENCE_checkpoints": "/mnt/checkpoints"}
    image = config.run_config.environment.docker.base_image
    volumes = {checkpoints: "/mnt/checkpoints"}
    docker("run", "--rm", *as_azureml(image, " ".join(config.command), tmp_path / "wd", volumes, env))
    assert_same_weights(tmp_path / "wd" / "outputs" / "model", plain_run[0] / "model")
    assert any(checkpoints.iterdir())
