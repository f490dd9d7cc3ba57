"""The settings that say where a run is tracked."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from wellcar.job.values import Model, Seconds


def _pairs(value: Any) -> Any:
    """Not a method: one of the same name in a task's settings would replace it."""
    if not isinstance(value, str):
        return value
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError("give a mapping, or pairs such as team=vision,stage=dev")
    return {name.strip(): text.strip() for name, _, text in pairs}


class TrackingSettings(Model):
    """Where the run goes. A job resumes across a change of these."""

    trackers: list[str] | None = Field(
        None,
        description="A comma list of `mlflow`, `azureml`, `wandb`, `tensorboard` and `path/to/file.py:Name`, "
        "or `none`. Default: what the environment offers, else MLflow on SQLite.",
    )
    experiment: str | None = Field(None, description="The experiment, or W&B project, that holds the run.")
    run_name: str | None = Field(None, description="Default: the platform's job name, or the task and fingerprint.")
    parent_run: str | None = Field(None, description="The run to nest under: an id, or a name to find or create.")
    log_to_parent: bool = Field(True, description="On AzureML, send a pipeline step's metrics to its parent too.")
    tags: Annotated[dict[str, Any] | None, BeforeValidator(_pairs)] = Field(
        None, description="Tags for the run: a mapping, or `team=vision,stage=dev`."
    )
    tracking_timeout: Seconds = Field(
        30, ge=0, description="The most time that the job waits for its trackers after the last step."
    )
    mlflow_uri: str | None = Field(
        None, description="The MLflow tracking URI, or SageMaker's ARN. Default: `MLFLOW_TRACKING_URI`."
    )
    mlflow_run_id: str | None = Field(None, description="An existing MLflow run to log to. Default: `MLFLOW_RUN_ID`.")
    mlflow_prefix: str = Field("", description="Text to put before each metric's name in MLflow, such as `fold1/`.")
    register_model: str | None = Field(None, description="Add a finished model to MLflow's registry under this name.")
    wandb_project: str | None = Field(None, description="The W&B project. Default: `experiment`, or `WANDB_PROJECT`.")
    wandb_entity: str | None = Field(None, description="The W&B team or user that owns the project.")
    wandb_group: str | None = Field(None, description="The W&B group. Default: `parent_run`.")
    wandb_tags: list[str] | None = Field(None, description="A comma list of W&B's own tags, which have no values.")
    wandb_id: str | None = Field(None, description="The W&B run id. Default: one that stays the same across restarts.")
    wandb_resume: Literal["allow", "must", "never"] = Field(
        "allow", description="Whether `wandb_id` may, must or must not exist when the job first starts."
    )
    wandb_offline: bool = Field(False, description="Write W&B's files for a later `wandb sync`, and call no server.")
    wandb_anonymous: bool = Field(False, description="Log without an account, on W&B clients that still allow it.")
    wandb_dir: str | None = Field(None, description="Where W&B's `wandb` folder goes. Default: the output folder.")
    wandb_config: dict[str, Any] | None = Field(None, description="More entries for the W&B run's config.")
    wandb_artifacts: Literal["none", "model", "checkpoints"] = Field(
        "model", description="What W&B gets as artifacts. `checkpoints` includes the model."
    )
    wandb_watch: Literal["none", "gradients", "weights", "all"] = Field(
        "none", description="Histograms of each parameter, for W&B and TensorBoard."
    )
    wandb_watch_every: int = Field(1000, ge=1, description="Steps between the histograms of `wandb_watch`.")
    tensorboard_dir: str | None = Field(
        None, description="The folder for TensorBoard's runs. Default: `tensorboard` in the output folder."
    )


def without_idle_tracking(params: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the tracking settings that are at their defaults: they say nothing about a run."""
    fields = TrackingSettings.model_fields
    return {name: value for name, value in params.items() if name not in fields or value != fields[name].default}
