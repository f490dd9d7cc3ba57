"""One job, started in the real image as each platform starts it."""

import json
import re
import subprocess
import tarfile

import wellcar
from support.containers import ROLE, THREADS, as_azureml, docker, flags, options
from support.jobs import assert_same_weights, metric_lines, read_json

MODEL_TRAINER = """
import json, sys
from sagemaker.core.shapes import OutputDataConfig
from sagemaker.train import ModelTrainer
from sagemaker.train.configs import Compute, InputData
from sagemaker.train.model_trainer import Mode

image, role, data, settings, environment = sys.argv[1:]
ModelTrainer(
    training_image=image,
    role=role,
    training_mode=Mode.LOCAL_CONTAINER,
    compute=Compute(instance_type="local_cpu", instance_count=1),
    hyperparameters=json.loads(settings),
    environment=json.loads(environment),
    output_data_config=OutputDataConfig(s3_output_path="s3://unused"),
).train(input_data_config=[InputData(channel_name="train", data_source=data)])
"""


def test_plain_docker_run_trains_and_tracks_with_no_network(plain_run):
    output, log = plain_run
    assert metric_lines(log)["val_accuracy"][-1] > 0.8
    assert read_json(output / "model" / "model.json")["complete"]
    assert list(output.parent.glob("*.db")), "no MLflow store"
    assert "Warning" not in log


def test_sagemaker_estimator_gives_the_same_weights_and_scrapes_every_metric(
    image, local_mode, wine, settings, plain_run, tmp_path, capsys
):
    from sagemaker.estimator import Estimator

    definitions = wellcar.metric_definitions()
    Estimator(
        image_uri=image,
        role=ROLE,
        instance_type="local",
        instance_count=1,
        hyperparameters=settings,
        metric_definitions=definitions,
        environment=THREADS,
        output_path=f"file://{tmp_path}",
    ).fit(f"file://{wine}")

    with tarfile.open(next(tmp_path.rglob("model.tar.gz"))) as archive:
        archive.extractall(tmp_path / "model", filter="data")
    assert_same_weights(tmp_path / "model", plain_run[0] / "model")

    lines = re.findall(r"## (.+?) ##: (\S+)", capsys.readouterr().out)
    assert [name for name, _ in lines] == re.findall(r"## (.+?) ##:", plain_run[1])
    for name, value in lines:
        matches = {d["Name"]: m[1] for d in definitions if (m := re.search(d["Regex"], f"## {name} ##: {value}"))}
        assert matches == {name: value}


def test_sagemaker_sdk_v3_gives_the_same_weights(image, local_mode, clients, wine, settings, plain_run, tmp_path):
    arguments = [image, ROLE, wine, json.dumps({**settings, "trackers": "none"}), json.dumps(THREADS)]
    result = subprocess.run(
        [clients / "python", "-c", MODEL_TRAINER, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert_same_weights(tmp_path / "artifacts" / "model", plain_run[0] / "model")


def test_azureml_gives_the_same_weights_as_an_unknown_user(image, wine, settings, plain_run, tmp_path):
    command = ["wellcar", *flags(settings), "--trackers=none"]
    env = {"AZURE_ML_INPUT_TRAIN": "/mnt/azureml/inputs/train", "PATH": "/usr/local/bin:/usr/bin:/bin"}
    docker("run", "--rm", *as_azureml(image, command, tmp_path, {wine: "/mnt/azureml/inputs/train:ro"}, env))
    assert_same_weights(tmp_path / "outputs" / "model", plain_run[0] / "model")


def test_the_image_has_what_gpus_need_and_a_consistent_environment(image):
    checks = (
        "pip check && test -f $(python -c 'import sysconfig; print(sysconfig.get_path(\"include\"))')/Python.h"
        " && g++ --version && python -c 'import ctypes, getpass; ctypes.CDLL(\"libibverbs.so.1\"); getpass.getuser()'"
        ' && touch "$HOME/x" ./x && test ! -e /opt/ml'
    )
    docker("run", "--rm", *options(), "--user=4242", "--entrypoint=sh", image, "-c", checks)
