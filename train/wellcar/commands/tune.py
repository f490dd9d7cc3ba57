"""`wellcar tune`: search for the best settings."""

import textwrap
from collections.abc import Sequence

from wellcar.settings.arguments import wants_help
from wellcar.settings.sweep import SweepSettings
from wellcar.supervisor.lifecycle import Supervisor
from wellcar.tuning.driver import tune
from wellcar.tuning.sweep import FLAGS


def main(argv: Sequence[str]) -> int:
    if wants_help(argv):
        print(_usage())
        return 0
    return Supervisor(argv).run(tune)


def _usage() -> str:
    flags = "\n".join(f"  --{name:<16}{SweepSettings.model_fields[name].description}" for name in FLAGS)
    return textwrap.dedent("""\
        usage: wellcar tune job.yaml [--setting VALUE ...]

        Runs the search that the job file describes, or goes on with it:

          sweep: {{trials: 8, space: {{lr: {{loguniform: [1e-4, 1e-1]}}, batch_size: [64, 256]}}}}

        {}

        Every setting of `wellcar train --help` can be given too, and holds for all trials.""").format(flags)
