import pytest

from support.mlflow_server import MlflowServer


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as running:
        yield running


@pytest.fixture
def on_server(server, request):
    """Settings that send a run to an experiment of this test's own."""
    return {"mlflow_uri": server.uri, "experiment": request.node.name}
