"""Keep every test, and every process that it starts, on this machine."""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

GUARD = Path(__file__).parent / "support" / "guard"
SESSION = Path(tempfile.mkdtemp(prefix="wellcar-tests-"))
CONNECTIONS = SESSION / "connections"
SAGEMAKER_CONFIG = SESSION / "sagemaker.yaml"
SAGEMAKER_CONFIG.write_text("SchemaVersion: '1.0'\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n")

# The developer's own accounts and launchers must not leak in.
OUTSIDE = ("AWS_", "AZURE", "MLFLOW_", "WANDB_", "SAGEMAKER_", "SM_", "RAY_", "OMPI_", "MASTER_", "WORLD_SIZE", "RANK")
for name in [name for name in os.environ if name.startswith(OUTSIDE)]:
    del os.environ[name]

# Set at import, because some clients read these as they are imported.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    SAGEMAKER_USER_CONFIG_OVERRIDE=str(SAGEMAKER_CONFIG),
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    AZUREML_CURRENT_CLOUD="AzureCloud",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",  # Or `ray start` reports that statistics are off.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    PYTHONPATH=str(GUARD),
    WELLCAR_TEST_GUARD=str(CONNECTIONS),
)
runpy.run_path(str(GUARD / "sitecustomize.py"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests run on one worker, so that the jobs and servers which they share are made once."""
    for item in items:
        if item.path.parent.name != "image" and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


@pytest.fixture(autouse=True)
def connections():
    """The record of refused connections. A test fails if it, or a process of its own, tried one."""
    yield CONNECTIONS
    if CONNECTIONS.exists():
        tried = CONNECTIONS.read_text()
        CONNECTIONS.unlink()
        pytest.fail(f"Tried to leave this machine:\n{tried}")


def pytest_unconfigure():
    shutil.rmtree(SESSION, ignore_errors=True)
