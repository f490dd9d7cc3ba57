"""The image that trains a model also serves it, under the SageMaker SDK's local mode."""

import io
import shutil
import tarfile
import uuid
from pathlib import Path

import pandas as pd
import pytest
import yaml

from support.containers import ROLE, THREADS, docker
from support.jobs import free_port, wellcar
from support.saved_models import assert_same_rows


@pytest.fixture
def session(image, tmp_path, monkeypatch):
    """The SDK calls its endpoint through a published port, which an internal network lacks.

    So its Compose files get a network that publishes on loopback alone and, with no address translation, leads nowhere.
    """
    from sagemaker.local import LocalSession
    from sagemaker.local.image import _SageMakerContainer

    if not shutil.which("docker-compose") and "v2" not in docker("compose", "version", expect=None):
        pytest.skip("needs Docker Compose, for the SageMaker SDK's local mode")
    network = f"wellcar-test-{uuid.uuid4().hex[:12]}"
    closed = {"enable_ip_masquerade": "false", "host_binding_ipv4": "127.0.0.1"}
    generate = _SageMakerContainer._generate_compose_file

    def generate_closed(container, *args, **kwargs):
        content = generate(container, *args, **kwargs)
        file = Path(container.container_root, "docker-compose.yaml")
        written = yaml.safe_load(file.read_text())
        options = {f"com.docker.network.bridge.{name}": value for name, value in closed.items()}
        written["networks"]["sagemaker-local"] = {"name": network, "driver_opts": options}
        file.write_text(yaml.safe_dump(written))
        return content

    monkeypatch.setattr(_SageMakerContainer, "_generate_compose_file", generate_closed)
    session = LocalSession()
    session.config = {"local": {"local_code": True, "serving_port": free_port(), "container_root": str(tmp_path)}}
    yield session
    for container in docker("ps", "--all", "--quiet", f"--filter=network={network}").split():
        docker("rm", "--force", container, expect=None)
    docker("network", "rm", network, expect=None)


def test_the_endpoint_batch_transform_the_command_and_mlflow_agree_row_for_row(
    image, session, wine, settings, tmp_path
):
    import mlflow.pyfunc
    from sagemaker.deserializers import JSONDeserializer
    from sagemaker.estimator import Estimator
    from sagemaker.serializers import CSVSerializer, JSONSerializer

    estimator = Estimator(
        image_uri=image,
        role=ROLE,
        instance_type="local",
        instance_count=1,
        hyperparameters={**settings, "trackers": "none"},
        environment=THREADS,
        output_path=f"file://{tmp_path}/job",
        sagemaker_session=session,
    )
    estimator.fit(f"file://{wine}")
    archive = next((tmp_path / "job").rglob("model.tar.gz"))
    rows = pd.read_csv(wine / "wine.csv")
    truth = rows.pop(settings["target"]).astype(str)
    printed = wellcar("predict", archive, wine / "wine.csv", cwd=tmp_path).stdout
    expected = pd.read_csv(io.StringIO(printed), dtype={"prediction": str})
    assert (expected["prediction"] == truth).mean() > 0.8

    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path / "model", filter="data")
    assert_same_rows(mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(rows), expected)

    predictor = estimator.deploy(1, "local", serializer=CSVSerializer(), deserializer=JSONDeserializer())
    try:
        assert_same_rows(predictor.predict(rows.to_numpy())["predictions"], expected)
        predictor.serializer = JSONSerializer()
        assert_same_rows(predictor.predict(rows.to_dict("records"))["predictions"], expected)
    finally:
        predictor.delete_endpoint()

    (tmp_path / "batch").mkdir()
    (tmp_path / "scored").mkdir()
    rows.to_csv(tmp_path / "batch" / "rows.csv", index=False, header=False)
    # The endpoint may not have let go of its port yet.
    session.config["local"]["serving_port"] = session.sagemaker_runtime_client.serving_port = free_port()
    transformer = estimator.transformer(1, "local", output_path=f"file://{tmp_path}/scored", accept="text/csv")
    transformer.transform(f"file://{tmp_path}/batch", content_type="text/csv", split_type="Line", logs=False)
    [scored] = (tmp_path / "scored").rglob("rows.csv.out")
    assert_same_rows(pd.read_csv(scored, names=expected.columns, dtype={"prediction": str}), expected)
