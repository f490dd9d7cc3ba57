"""The settings that say where a run is tracked."""

from pydantic import Field

from wellcar.job.values import Model


class TrackingSettings(Model):
    """Where the run goes. A job resumes across a change of these."""

    trackers: list[str] | None = Field(
        None, description="A comma list, or `none`. Default: what the environment offers, else MLflow on SQLite."
    )
    experiment: str | None = Field(None, description="The experiment, or W&B project, that holds the run.")
    run_name: str | None = Field(None, description="Default: the platform's job name, or the task and fingerprint.")
    parent_run: str | None = Field(None, description="The run to nest under: an id, or a name to find or create.")
    log_to_parent: bool = Field(True, description="On AzureML, send a pipeline step's metrics to its parent too.")
