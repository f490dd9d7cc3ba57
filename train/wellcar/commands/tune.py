"""`wellcar tune`: search for the best settings."""

from collections.abc import Sequence

from wellcar.settings.arguments import wants_help
from wellcar.settings.sweep import SweepSettings
from wellcar.supervisor.lifecycle import Supervisor
from wellcar.tuning.sweep import FLAGS, tune

_USAGE = """\
usage: wellcar tune job.yaml [--setting VALUE ...]

Runs the search that the job file describes, or goes on with it:

  sweep: {trials: 8, space: {lr: {loguniform: [1e-4, 1e-1]}, batch_size: [64, 256]}}
"""


def main(argv: Sequence[str]) -> int:
    if not wants_help(argv):
        return Supervisor(argv).run(tune)
    print(_USAGE, *(f"  --{name:<16}{SweepSettings.model_fields[name].description}" for name in FLAGS), sep="\n")
    print("\nEvery setting of `wellcar train --help` can be given too, and holds for all trials.")
    return 0
