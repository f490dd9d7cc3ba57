"""Real boto3 and the real SageMaker SDK, against moto."""

import json
import time
from pathlib import Path

import boto3
import pytest
from moto import mock_aws
from moto.sagemaker.models import sagemaker_backends

import wellcar
from wellcar import submit
from wellcar.submit import cloudwatch

RAW = {
    "VpcConfig": {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]},
    "OutputDataConfig": {"KmsKeyId": "alias/runs"},
    "Tags": [{"Key": "équipe", "Value": "churn 2"}],
}
SPOT = {"spot": True, "instance_count": 2, "sharded": True, "time_limit": "2h", "request": RAW}


@pytest.fixture
def bucket():
    with mock_aws():
        yield boto3.resource("s3").create_bucket(Bucket="bucket")


def describe(name):
    return boto3.client("sagemaker").describe_training_job(TrainingJobName=name)


def channel_files(bucket, job):
    found = {}
    for channel in job["InputDataConfig"]:
        prefix = channel["DataSource"]["S3DataSource"]["S3Uri"].removeprefix("s3://bucket/")
        found[channel["ChannelName"]] = {
            item.key.removeprefix(prefix): item.get()["Body"].read() for item in bucket.objects.filter(Prefix=prefix)
        }
    return found


def test_a_spot_job_on_two_hosts_with_raw_fields(job_file):
    job = submit.request("sagemaker", job_file, section=SPOT)
    assert job["AlgorithmSpecification"]["TrainingImage"].startswith("123456789012.dkr.ecr.us-east-1.")
    assert job["AlgorithmSpecification"]["MetricDefinitions"] == wellcar.metric_definitions()
    assert job["HyperParameters"] == {"target": "churned", "epochs": "20"}
    assert job["EnableManagedSpotTraining"]
    assert job["StoppingCondition"] == {"MaxRuntimeInSeconds": 7200, "MaxWaitTimeInSeconds": 14400}
    assert job["CheckpointConfig"]["S3Uri"] == f"s3://bucket/runs/{job['TrainingJobName']}/checkpoints"
    assert job["ResourceConfig"]["InstanceCount"] == 2
    assert job["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3DataDistributionType"] == "ShardedByS3Key"
    assert job["OutputDataConfig"] == {"S3OutputPath": "s3://bucket/runs", "KmsKeyId": "alias/runs"}
    assert job["VpcConfig"] == RAW["VpcConfig"]


@pytest.mark.parametrize(
    ("settings", "section", "modes"),
    [
        ({"stream": True}, {}, ["FastFile", "File"]),
        ({"stream": ["train", "validation"], "task": "lm"}, {}, ["FastFile", "FastFile"]),
        ({"stream": True}, {"input_mode": "File"}, ["File", "File"]),
        ({"stream": True, "task": "plain.py:Mine"}, {}, ["FastFile", "File"]),
        ({"stream": True, "task": "own.py:Mine"}, {}, ["File", "File"]),
        ({"stream": True, "script": "plain.py"}, {}, ["File", "File"]),
    ],
)
def test_a_streamed_channel_is_mounted_unless_told_otherwise(write_job, settings, section, modes):
    job_file = write_job(settings=settings, channels={"training": "data", "validation": "s3://bucket/held-out/"})
    (job_file.parent / "plain.py").write_text("class Mine: pass")
    (job_file.parent / "own.py").write_text("class Mine:\n    class Settings:\n        stream: bool = False")
    job = submit.request("sagemaker", job_file, section=section)
    found = {channel["ChannelName"]: channel["InputMode"] for channel in job["InputDataConfig"]}
    assert [found["training"], found["validation"]] == modes


def test_a_stream_that_the_job_would_refuse_is_not_submitted(write_job):
    with pytest.raises(wellcar.UserError, match="the tabular task reads all of its data"):
        submit.request("sagemaker", write_job(settings={"stream": True, "target": "churned"}))
    with pytest.raises(wellcar.UserError, match="'trian', which is no channel"):
        submit.request("sagemaker", write_job(settings={"stream": "trian", "task": "lm"}))


def test_data_is_uploaded_again_only_when_it_has_changed(job_file, bucket, capsys):
    first, second = (submit.run("sagemaker", job_file, wait=False) for _ in range(2))
    assert first.exit_code is None
    assert first.name != second.name
    assert capsys.readouterr().err.count("Uploading") == 1
    (job_file.parent / "data" / "train.csv").write_text("age,churned\n1,no\n")
    third = submit.run("sagemaker", job_file, wait=False)
    assert channel_files(bucket, describe(third.name)) == {"train": {"train.csv": b"age,churned\n1,no\n"}}
    assert channel_files(bucket, describe(first.name))["train"]["train.csv"].endswith(b"47,no\n")


def test_a_task_file_travels_with_the_modules_it_imports_and_nothing_else(write_job, bucket):
    job_file = write_job(settings={"task": "task.py:Mine", "init_from": "old.tar.gz"})
    for name, text in {"task.py": "import layers", "layers.py": "", "other.py": "", "old.tar.gz": "x"}.items():
        (job_file.parent / name).write_text(text)
    job = describe(submit.run("sagemaker", job_file).name)
    files = channel_files(bucket, job)
    assert set(files["code"]) == {"task.py", "layers.py"}
    assert set(files["init_from"]) == {"old.tar.gz"}
    assert job["HyperParameters"] == {
        "task": "/opt/ml/input/data/code/task.py:Mine",
        "init_from": "/opt/ml/input/data/init_from/old.tar.gz",
    }


def test_a_source_folder_travels_without_hidden_files_or_environments(write_job, bucket):
    job_file = write_job(settings={"script": "run/train.py", "source_dir": "src"})
    for name in ("run/train.py", "requirements.txt", ".env", ".git/HEAD", "env/pyvenv.cfg", "outputs/model.pth"):
        (job_file.parent / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (job_file.parent / "src" / name).write_text("x")
    (job_file.parent / "src" / "run" / "loop").symlink_to("..")
    job = describe(submit.run("sagemaker", job_file).name)
    assert set(channel_files(bucket, job)["code"]) == {"run/train.py", "requirements.txt"}
    code = "/opt/ml/input/data/code"
    assert job["HyperParameters"] == {"script": f"{code}/run/train.py", "source_dir": code}


@pytest.mark.parametrize("extra", [{"prompt": "x" * 2501}, {"prompt": "a\nb"}, {f"p{n}": "1" for n in range(101)}])
def test_settings_that_do_not_fit_travel_as_a_file(extra, write_job, bucket):
    settings = {"script": "/app/train.py", **extra, "stall_timeout": "1h"}
    job = describe(submit.run("sagemaker", write_job(settings=settings)).name)
    direct, filed = job["HyperParameters"], json.loads(channel_files(bucket, job)["settings"]["settings.json"])
    assert direct.pop("config") == "/opt/ml/input/data/settings/settings.json"
    assert filed["settings"] | direct == settings
    assert "stall_timeout" in direct


def test_a_missing_bucket_is_a_user_error(job_file, bucket):
    with pytest.raises(wellcar.UserError, match="Cannot upload to s3://absent/"):
        submit.run("sagemaker", job_file, section={"output": "s3://absent"})


@pytest.mark.parametrize(
    ("status", "detail", "reason", "exit_code"),
    [
        ("Completed", "Completed", None, 0),
        ("Stopped", "MaxRuntimeExceeded", None, 143),
        ("Failed", "Failed", "AlgorithmError: No column churned., exit code: 2", 2),
        ("Failed", "Failed", "CapacityError: none left", 1),
    ],
)
def test_following_prints_each_line_once_and_gives_the_outcome(
    status, detail, reason, exit_code, job_file, bucket, monkeypatch, capsys
):
    logs, group = boto3.client("logs"), {"logGroupName": "/aws/sagemaker/TrainingJobs"}
    jobs = sagemaker_backends["123456789012"]["us-east-1"].training_jobs

    def write(host, message):
        stream = {**group, "logStreamName": f"watched/{host}-1700000000"}
        if not logs.describe_log_streams(**group, logStreamNamePrefix=stream["logStreamName"])["logStreams"]:
            logs.create_log_stream(**stream)
        logs.put_log_events(**stream, logEvents=[{"timestamp": int(time.time() * 1000), "message": message}])

    def service():
        """moto's jobs finish at once. This plays a job that takes a step between each two looks."""
        job = jobs["watched"]
        job.training_job_status, job.secondary_status = "InProgress", "Starting"
        yield
        logs.create_log_group(**group)
        write("algo-1", "## loss ##: 0.5")
        write("algo-2", "joined")
        yield
        write("algo-1", "## loss ##: 0.4")
        job.training_job_status, job.secondary_status, job.failure_reason = status, detail, reason
        yield

    steps = service()
    real_describe = type(sagemaker_backends["123456789012"]["us-east-1"]).describe_training_job
    monkeypatch.setattr(
        "moto.sagemaker.models.SageMakerModelBackend.describe_training_job",
        lambda *arguments: next(steps) or real_describe(*arguments),
    )
    monkeypatch.setattr(cloudwatch, "_POLL_SECONDS", 0)

    outcome = submit.run("sagemaker", job_file, section={"request": {"TrainingJobName": "watched"}})

    out, err = capsys.readouterr()
    assert outcome.exit_code == exit_code
    assert out.splitlines() == ["## loss ##: 0.5", "[algo-2] joined", "## loss ##: 0.4"]
    assert (reason or detail) in err
    assert ("--set checkpoints=" in err) == (exit_code == 143)


def test_the_estimator_makes_the_same_request(job_file, bucket):
    estimator, inputs = submit.estimator(job_file, section=SPOT, keywords={"base_job_name": "mine"})
    estimator.fit(inputs, wait=False)
    made = describe(estimator.latest_training_job.name)
    ours = submit.request("sagemaker", job_file, section=SPOT)
    assert made["TrainingJobName"].startswith("mine-")
    for field in ("HyperParameters", "InputDataConfig", "OutputDataConfig", "ResourceConfig", "StoppingCondition"):
        assert made[field] == ours[field]
    assert made["VpcConfig"] == RAW["VpcConfig"]
    assert made["EnableManagedSpotTraining"]
    assert set(channel_files(bucket, made)["train"]) == {"train.csv"}


def test_the_estimator_refuses_a_raw_field_that_it_would_drop(job_file, bucket):
    with pytest.raises(wellcar.UserError, match=r"InfraCheckConfig\.EnableInfraCheck"):
        submit.estimator(job_file, section={"request": {"InfraCheckConfig": {"EnableInfraCheck": True}}})


def test_a_local_estimator_mounts_folders_and_uploads_nothing(job_file, bucket):
    estimator, inputs = submit.estimator(job_file, section={"instance_type": "local"})
    assert estimator.sagemaker_session.local_mode
    assert estimator.image_uri == "wellcar:latest"
    assert [path.name for path in Path(inputs["train"].removeprefix("file://")).iterdir()] == ["train.csv"]
    assert not list(bucket.objects.all())


def test_bare_flags_keep_their_meaning_as_hyperparameters(write_job):
    job_file = write_job(settings={"compile": True})
    assert submit.request("sagemaker", job_file, settings={"no-compile": True})["HyperParameters"] == {
        "compile": "false"
    }
    job_file = write_job(settings={"script": "/app/train.py", "script_args": "fit -v"})
    values = submit.request("sagemaker", job_file, settings={"fp16": True})["HyperParameters"]
    assert json.loads(values.pop("script_args")) == ["--fp16", "fit", "-v"]
    assert values == {"script": "/app/train.py"}


def test_a_prefix_that_would_bring_its_neighbour_too_is_refused(job_file, bucket):
    bucket.put_object(Key="churn/train/a.csv", Body=b"x")
    submit.run("sagemaker", job_file, channels={"train": "s3://bucket/churn/train"}, wait=False)
    bucket.put_object(Key="churn/train_old/a.csv", Body=b"x")
    with pytest.raises(wellcar.UserError, match=r"train_old/.*End the URI with a slash"):
        submit.run("sagemaker", job_file, channels={"train": "s3://bucket/churn/train"}, wait=False)
    submit.run("sagemaker", job_file, channels={"train": "s3://bucket/churn/train/"}, wait=False)


def test_a_project_travels_without_its_data_and_runs_but_with_all_its_packages(write_job, bucket):
    job_file = write_job(settings={"script": "train.py", "source_dir": ".", "output_dir": "runs"})
    for name in ("train.py", "data/load.py", "lib/outputs/heads.py", "runs/1/model.pth", "env/conda-meta/history"):
        (job_file.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (job_file.parent / name).write_text("x")
    job = describe(submit.run("sagemaker", job_file, channels={"train": job_file.parent / "data"}).name)
    assert set(channel_files(bucket, job)["code"]) == {"churn.yaml", "train.py", "data/load.py", "lib/outputs/heads.py"}


def test_a_tracker_file_and_a_model_archive_travel(write_job, bucket):
    job_file = write_job(settings={"task": "text", "trackers": "mlflow,mine.py:Mine", "model": "bert.tar.gz"})
    for name in ("mine.py", "bert.tar.gz"):
        (job_file.parent / name).write_text("x")
    job = describe(submit.run("sagemaker", job_file).name)
    assert set(channel_files(bucket, job)["code"]) == {"mine.py"}
    assert json.loads(job["HyperParameters"]["trackers"]) == ["mlflow", "/opt/ml/input/data/code/mine.py:Mine"]
    assert job["HyperParameters"]["model"] == "/opt/ml/input/data/pretrained/bert.tar.gz"
