import pytest

from wellcar import Settings, UserError
from wellcar.job.job import Cluster
from wellcar.settings.values import validate
from wellcar.staging.request import read_request

AZURE = {"AZUREML_RUN_ID": "run-1"}
TORCH = {"MASTER_ADDR": "node-0", "MASTER_PORT": "6105"}


def test_channels_and_outputs_come_from_every_kind_of_variable(tmp_path):
    environ = AZURE | {
        "AZURE_ML_INPUT_Train": str(tmp_path),
        "AZUREML_DATAREFERENCE_validation": str(tmp_path),
        "AZUREML_DATASET_ENVIRONMENT_VARS": "extra:mount,direct:direct,",
        "extra": str(tmp_path),
        "direct": "4f3a-dataset-id",
        "AZURE_ML_OUTPUT_CHECKPOINTS": "/mnt/checkpoints",
    }
    request = read_request([], environ)
    assert set(request.sources) == {"train", "validation", "extra"}
    assert str(request.platform.checkpoints) == "/mnt/checkpoints"


def test_a_stop_has_100_seconds_unless_the_job_says_otherwise():
    assert read_request([], AZURE).stop_timeout == 100
    assert read_request(["--stop_timeout", "20"], AZURE).stop_timeout == 20


def test_the_platforms_own_keys_are_no_error_but_the_users_are():
    environ = AZURE | {"AZUREML_SWEEP_lr": "0.5", "AML_PARAMETER_Node_Count": "2", "AZUREML_PARAMETER_region": "x"}
    request = read_request(["--compile", "True"], environ)
    settings = validate(Settings, request.values, optional=request.optional)
    assert (settings.lr, settings.compile, request.platform.trial) == (0.5, True, True)
    request = read_request(["--region", "x"], environ)
    with pytest.raises(UserError, match="Unknown setting 'region'"):
        validate(Settings, request.values, optional=request.optional)


@pytest.mark.parametrize(
    ("variables", "argv", "expected"),
    [
        ({"WORLD_SIZE": "1", "RANK": "0"}, [], Cluster()),
        (
            TORCH | {"WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1", "NODE_RANK": "1", "AZUREML_NODE_COUNT": "2"},
            [],
            Cluster(4, 3, "node-0", 6105, local_rank=1, local_size=2),
        ),
        (TORCH | {"WORLD_SIZE": "2", "NODE_RANK": "1"}, [], Cluster(2, 1, "node-0", 6105)),
        (
            TORCH | {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "0", "NODE_RANK": "1"},
            ["--processes", "4"],
            Cluster(2, 1, "node-0", 6105),
        ),
        (
            {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "AZ_BATCH_MASTER_NODE": "node-0:6000"},
            [],
            Cluster(2, 1, "node-0", 6000, local_rank=0),
        ),
        (
            {f"OMPI_COMM_WORLD_{name}": "2" for name in ("SIZE", "LOCAL_SIZE")}
            | {f"OMPI_COMM_WORLD_{name}": "1" for name in ("RANK", "LOCAL_RANK")},
            [],
            Cluster(2, 1, local_rank=1, local_size=2),
        ),
        ({}, ["--hosts", "2", "--host_rank", "1", "--master_addr", "node-0"], Cluster(2, 1, "node-0")),
    ],
)
def test_the_topology(variables, argv, expected):
    assert read_request(argv, AZURE | variables).cluster == expected
