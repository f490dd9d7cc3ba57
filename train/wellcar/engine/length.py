"""How long a job trains."""

from dataclasses import dataclass

from wellcar.job.errors import UserError


def describe_epochs(done: int) -> str:
    return f"after {done} epoch{'s' * (done > 1)}" if done else "in the first epoch"


@dataclass(frozen=True)
class Length:
    epochs: int | None
    max_steps: int | None
    steps_per_epoch: int | None

    @property
    def total_steps(self) -> int | None:
        by_epochs = self.epochs and self.steps_per_epoch and self.epochs * self.steps_per_epoch
        return min(filter(None, (by_epochs, self.max_steps)), default=None)

    @property
    def total_epochs(self) -> int | None:
        total = self.total_steps
        return -(-total // self.steps_per_epoch) if total and self.steps_per_epoch else self.epochs

    def reached(self, epoch: int, step: int) -> bool:
        return epoch == self.epochs or step == self.max_steps

    def check_not_passed(self, epoch: int, position: int, step: int) -> None:
        """A longer run's weights would not be what was asked for."""
        if (self.epochs and epoch + bool(position) > self.epochs) or (self.max_steps and step > self.max_steps):
            raise UserError(
                f"This job's checkpoint is at step {step}, {describe_epochs(epoch)}, which is more than was asked for. "
                "Ask for at least that much, give another output or checkpoint folder, or start over with --fresh."
            )
