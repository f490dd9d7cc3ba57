"""Every setting that all tasks share. A task declares more by subclassing `Settings`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter, field_validator

from wellcar.base.secrets import redact
from wellcar.settings.metric_patterns import MetricPatterns
from wellcar.settings.values import Model, Seconds, seconds

_TASK = "`tabular`, `image`, `text`, `lm` or `path/to/file.py:Name`. Default: told from the data."


def _pairs(value: Any) -> Any:
    """Not a method: one of the same name in a task's settings would replace it."""
    if not isinstance(value, str):
        return value
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError("give a mapping, or pairs such as team=vision,stage=dev")
    return {name.strip(): text.strip() for name, _, text in pairs}


def _switch_or_names(value: Any) -> Any:
    """A platform sends a bare flag as `True`, which has been read as a list of one name."""
    words = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    if isinstance(value, list) and len(value) == 1:
        return words.get(str(value[0]).lower(), value)
    return value


def _size(value: Any) -> Any:
    try:
        return value if value is None else TypeAdapter(ByteSize).validate_python(value)
    except ValueError:
        raise ValueError("give a size, such as 500MB or 2GB, or 0") from None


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
        30,
        ge=0,
        description="The most time that the job waits for its trackers after the last step. "
        "Unless you give it, the wait goes on while a finished model's upload moves.",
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


class RecipeSettings(Model):
    """What is trained, and how. Changing one of these makes a different job."""

    task: str | None = Field(None, description=_TASK)
    target: str | None = Field(None, description="The label column, by name or 0-based index.")
    model: str | None = Field(None, description="The architecture or pretrained model. Default: the task's.")
    batch_size: int = Field(64, ge=1, description="The global batch, whatever the number of processes.")
    optimizer: Literal["adamw", "adam", "sgd", "adagrad", "rmsprop"] = Field("adamw", description="The optimizer.")
    lr: float = Field(1e-3, gt=0, description="The peak learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Weight decay, on matrices only: not on biases or norms.")
    momentum: float = Field(0.9, ge=0, lt=1, description="Momentum of `sgd` and `rmsprop`.")
    schedule: Literal["constant", "cosine", "linear"] = Field(
        "constant", description="How the learning rate falls to zero after the warm-up."
    )
    warmup: float = Field(0.0, ge=0, description="Warm-up: a share of all steps if below 1, else a number of steps.")
    clip_norm: float = Field(0.0, ge=0, description="Clip gradients to this total norm. 0 turns clipping off.")
    wellcar_ema_decay: float = Field(
        0.0, ge=0, lt=1, description="Evaluate and save a moving average of the weights, with this decay. 0 keeps none."
    )
    monitor: str | None = Field(
        None, description="The metric that picks the best epoch. Default: `val_loss`, or the task's choice."
    )
    monitor_mode: Literal["auto", "min", "max"] = Field(
        "auto", description="Whether lower or higher is better. `auto` tells from the metric's name."
    )
    patience: int = Field(
        0,
        ge=0,
        description="Stop after this many epochs, or evaluations with `eval_every`, without a better `monitor`. "
        "0 never stops.",
    )
    wellcar_eval_every: int | None = Field(
        None, ge=1, description="Steps between evaluations on the validation data. Default: at each epoch's end."
    )
    wellcar_eval_on_start: bool = Field(
        False, description="Evaluate before the first step too. The starting weights are saved if none are better."
    )
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = Field(
        "auto",
        description="The arithmetic's type. `auto` is bf16 on an Ampere or later GPU, and fp32 elsewhere.",
    )
    wellcar_stream: Annotated[bool | list[str], BeforeValidator(_switch_or_names)] = Field(
        False,
        description="Read the train channel, or a comma list of channels, where it lies, with no download or copy. "
        "For `lm` and for a Task that uses `wellcar.Shards`.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the weights, the split and the order of samples.")


class RunSettings(Model):
    """For how long, on what and where. A job resumes across a change of these.

    A new field's name starts with `wellcar_`, so that it takes none from a task or a script. People may leave that
    out wherever the shorter name is free.
    """

    config: str | None = Field(None, description="A YAML or JSON file of settings, or a job file.")
    script: str | None = Field(None, description="Run this program of your own in place of a task.")
    script_args: list[str] | None = Field(
        None, description="Words for the script, as after `--`: a list, or text that is split as a shell would."
    )
    wellcar_command: list[str] | None = Field(
        None, description="Run this command in place of a task: a list, or text that is split as a shell would."
    )
    wellcar_auto_resume: bool = Field(True, description="Save and resume a script's Hugging Face or Lightning trainer.")
    wellcar_prove_resume: bool = Field(
        False, description="In `check`, run a script for a few steps, with and without a stop, and compare the weights."
    )
    wellcar_metric_patterns: MetricPatterns | None = Field(
        None, description="Regexes for a script's printed metrics: a mapping, or SageMaker's `metric_definitions`."
    )
    source_dir: str | None = Field(
        None, description="The project that holds the task or script: a folder, archive, `s3://` path or channel."
    )
    train: str | None = Field(None, description="Training data: a file, a folder or an `s3://` prefix.")
    validation: str | None = Field(None, description="Data that is scored after each epoch, or by `eval_every`.")
    test: str | None = Field(None, description="Data that is scored once, with the saved model.")
    wellcar_stream_cache: Annotated[ByteSize | None, BeforeValidator(_size)] = Field(
        None,
        description="The most of each host's disk that keeps streamed `s3://` data, such as `20GB`. 0 keeps nothing. "
        "Default: 2 GB, or a tenth of the free disk if that is less.",
    )
    init_from: str | None = Field(None, description="A model folder or archive whose weights the run starts from.")
    resume_from: str | None = Field(
        None,
        description="An earlier run's outputs: go on from this job's checkpoints there, or else from its model. "
        "Or the fingerprint of a job that diverged, to go on with another `lr`.",
    )
    epochs: int = Field(10, ge=1, description="Passes over the training data.")
    max_steps: int | None = Field(None, ge=1, description="End after this many steps. Alone, it overrides `epochs`.")
    output_dir: str | None = Field(None, description="Metrics, report and journal. Default: the platform's folder.")
    model_dir: str | None = Field(None, description="The saved model. Default: the platform's folder.")
    checkpoint_dir: str | None = Field(None, description="A folder or an `s3://` prefix. Default: the platform's.")
    checkpoint_every: str = Field("5m", description="Steps (`200`) or time (`30s`, `5m`, `1h`) between checkpoints.")
    keep_checkpoints: int = Field(3, ge=1, description="How many of this job's checkpoints to keep.")
    fresh: bool = Field(False, description="Delete this job's checkpoints and start over, in a new run.")
    wellcar_on_divergence: Literal["fail", "rewind"] = Field(
        "fail", description="After a NaN loss, `fail`, or `rewind` to a checkpoint and skip the batches at fault."
    )
    log_every: int = Field(10, ge=1, description="Steps between step-level points.")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="`auto`, `cpu`, `cuda` or `cuda:N`.")
    compile: bool = Field(False, description="Run the model through `torch.compile`.")
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = Field(
        "default", description="The `mode` of `torch.compile`."
    )
    channels_last: bool = Field(False, description="Keep convolutions' weights in the channels-last layout.")
    prefetch: bool = Field(False, description="Copy each batch to the GPU while the last step still runs.")
    wellcar_profile: bool = Field(False, description="Write a trace of three steps, from torch's profiler.")
    micro_batch_size: int | None = Field(
        None,
        ge=1,
        description="Most samples in one forward pass. Default: as many as fit in memory, "
        "or for `lm` on the CPU in 1 GiB.",
    )
    workers: int | None = Field(
        None, ge=0, description="Data-loading processes for each rank. Default: 0 on the CPU, up to 8 on a GPU."
    )
    processes: int | None = Field(
        None, ge=1, description="Ranks on this host. Default: one for each GPU, but 1 for `tabular` or without GPUs."
    )
    strategy: Literal["ddp", "fsdp", "hsdp"] = Field(
        "ddp", description="`ddp` copies the model to each rank, `fsdp` shards it, and `hsdp` shards it on each host."
    )
    wellcar_gather_fp32: bool = Field(
        False, description="Gather a sharded model's weights in fp32, for layers that switch autocast off."
    )
    hosts: int | None = Field(None, ge=1, description="The number of hosts, where no platform says it.")
    host_rank: int | None = Field(None, ge=0, description="This host's number, from 0.")
    master_addr: str | None = Field(None, description="The name or address of host 0.")
    master_port: int | None = Field(
        None, ge=1, lt=65535, description="A free port on host 0; the next one is used too. Default: 29500."
    )
    stop_timeout: Seconds | None = Field(
        None, gt=0, description="Time from SIGTERM to exit. Default: 8 s, or 100 s on SageMaker and AzureML."
    )
    wellcar_restarts: int = Field(
        3, ge=0, description="How often in a row a crashed or hung job starts again without getting further. 0 never."
    )
    stall_timeout: Seconds = Field(1800, ge=0, description="A job hangs after this long without progress. 0 is never.")
    peer_timeout: Seconds = Field(
        120, gt=0, description="Fail after this long without word from another host. One that is back sooner rejoins."
    )
    join_timeout: Seconds = Field(1200, gt=0, description="How long to wait at the start for the other hosts.")

    @field_validator("checkpoint_every", mode="before")
    @classmethod
    def _steps_or_time(cls, value: Any) -> str:
        text = str(value).strip()
        amount = int(text) if text.isdecimal() else seconds(text)
        if isinstance(amount, str) or amount <= 0:
            raise ValueError("give a number of steps, such as 200, or a time, such as 30s, 5m or 1h")
        return text


class LaunchSettings(TrackingSettings, RunSettings):
    """What a supervisor can know without the task, which may declare the other settings anew."""

    task: str | None = Field(None, description=_TASK)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        yield from redact(dict(self)).items()


class Settings(LaunchSettings, RecipeSettings):
    """All settings, flat and immutable. Subclass it to add a task's own, or to change defaults."""


def affects_result(name: str) -> bool:
    return name not in RunSettings.model_fields and name not in TrackingSettings.model_fields
