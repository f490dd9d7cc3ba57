"""What a job does, and says, when a batch is small for its number of ranks."""

from torch import nn

from wellcar.engine.batch_norm import FEWEST_SAMPLES, local_norms
from wellcar.engine.batches import DatasetBatches
from wellcar.engine.task import Task
from wellcar.engine.world import World
from wellcar.job import console


def fit_default_batch(task: Task, world: World, resumed: bool, stored: int | None) -> None:
    """For a built-in task that chose its own batch size: every rank gets a sample.

    A job keeps the size that it began with, since its position in the data is counted in batches.
    """
    usual = task.settings.batch_size
    size = (stored or usual) if resumed else max(usual, world.size)
    if size != usual:
        console.say(f"The batch size is {size}, not the usual {usual}, since this job began on {size} processes.")
        task.settings = task.settings.model_copy(update={"batch_size": size})


def warn_of_idle_ranks(batches: DatasetBatches, world: World) -> None:
    samples = min(batches.samples, batches.batch_size or 0)
    if samples < world.size:
        advice = f"Raise batch_size to {world.size} or more, or use" if batches.samples >= world.size else "Use"
        console.warn(
            f"A batch has {samples} sample{'s' * (samples > 1)}, so {world.size - samples} of the {world.size} "
            f"processes compute nothing that counts. {advice} fewer processes."
        )


def must_share_norms(model: nn.Module, batches: DatasetBatches, world: World, built_in: bool) -> bool:
    """Whether batch norm is to see all ranks' samples. A user's own model is left as it is, with a warning."""
    each = max(1, min(batches.samples, batches.batch_size or 0) // world.size)
    if world.size == 1 or each >= FEWEST_SAMPLES or not local_norms(model):
        return False
    few = f"Each process has {each} sample{'s' * (each > 1)} of a batch"
    if built_in:
        console.say(f"{few}, so batch norm takes its statistics from all processes together.")
    else:
        advice = f"Raise batch_size to {FEWEST_SAMPLES * world.size}, or use fewer processes."
        if world.device.type == "cuda":
            advice += " Or return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model) from model()."
        console.warn(f"{few}, and batch norm sees only those. {advice}")
    return built_in
