"""A job as AzureML SDK v1's `ScriptRunConfig`."""

import re
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError, require
from wellcar.submit.azureml import SHARED_MEMORY, checkpoint_uri, command, mounted
from wellcar.submit.files import data_files, snapshot
from wellcar.submit.plan import Plan, say_folders_left_out
from wellcar.submit.sections import AzureMLSection

# What AzureML accepts as a run's snapshot.
_MAX_FILES = 2000
_MAX_BYTES = 300 * 2**20


def build(plan: Plan[AzureMLSection]) -> Any:
    core = require("azureml.core", "azureml")
    runconfig = require("azureml.core.runconfig", "azureml")
    section = plan.section
    say_folders_left_out(plan)
    if not section.compute:
        raise UserError("SDK v1 has no serverless compute. Name a cluster as compute in the azureml section.")
    if section.request:
        raise UserError("azureml.request holds SDK v2 fields. Remove it, and set the result's run_config instead.")

    mounts = {name: source for name, source in mounted(plan).items() if isinstance(source, str)}
    mounts["checkpoints"] = checkpoint_uri(plan)
    places = {name: f"$AZUREML_DATAREFERENCE_{name}" for name in mounts}
    files = dict(plan.code.files) if plan.code else {}
    for name, source in plan.inputs.items():
        if isinstance(source, Path):
            folder = f"wellcar-inputs/{name}"
            files |= {f"{folder}/{inner}": path for inner, path in data_files(source).items()}
            inside = re.sub(r'(["$`\\])', r"\\\1", source.name)  # A place stands in double quotes.
            places[name] = f"{folder}/{inside}" if source.is_file() else folder
    _check_size(files)

    checkpoints = places.pop("checkpoints")
    config = core.ScriptRunConfig(
        source_directory=str(snapshot(files)),
        command=[command(plan, places, checkpoints)],
        compute_target=section.compute.removeprefix("azureml:"),
        environment=core.Environment.from_docker_image("wellcar", plan.image),
        docker_runtime_config=runconfig.DockerConfiguration(use_docker=True, shm_size=SHARED_MEMORY),
        distributed_job_config=(
            runconfig.PyTorchConfiguration(node_count=section.instance_count) if section.instance_count > 1 else None
        ),
        max_run_duration_seconds=section.time_limit or core.ScriptRunConfig.MAX_DURATION_SECONDS_DEFAULT,
    )
    config.run_config.environment_variables = dict(section.env)
    for name, uri in mounts.items():
        datastore, path = _split(uri)
        config.run_config.data_references[name] = runconfig.DataReferenceConfiguration(datastore, "mount", path)
    return config


def _split(uri: str) -> tuple[str, str]:
    match = re.fullmatch(r"azureml://(?:.*/)?datastores/([^/]+)/paths/(.*)", uri)
    if not match:
        raise UserError(f"SDK v1 cannot mount {uri}. Write it as azureml://datastores/NAME/paths/PATH.")
    return match[1], match[2]


def _check_size(files: dict[str, Path]) -> None:
    size = sum(path.stat().st_size for path in files.values())
    if len(files) > _MAX_FILES or size > _MAX_BYTES:
        raise UserError(
            f"The local data and code are {len(files)} files and {size / 2**20:.0f} MB, but SDK v1 sends at most "
            f"{_MAX_FILES} files and {_MAX_BYTES // 2**20} MB. Upload the data, and name it as "
            "azureml://datastores/NAME/paths/PATH."
        )
