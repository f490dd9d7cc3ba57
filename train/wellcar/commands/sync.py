"""`wellcar sync`: deliver a run to its trackers after the job is over."""

from collections.abc import Sequence
from pathlib import Path

from wellcar.base import secrets
from wellcar.commands.parser import Parser
from wellcar.settings.schema import TrackingSettings
from wellcar.tracking.sync import sync_with_trials

_SETTINGS = ("trackers", "mlflow_uri", "mlflow_run_id", "experiment")


def main(argv: Sequence[str]) -> int:
    about = "Deliver what a run's trackers have not received. With settings, send the run somewhere else."
    parser = Parser("sync", about)
    parser.add_argument("output_dir", nargs="?", default="outputs/latest", help="default: outputs/latest")
    parser.option("timeout", type=float, default=1800, metavar="SECONDS", help="default: 1800")
    for name in _SETTINGS:
        parser.option(name, metavar="VALUE", help=TrackingSettings.model_fields[name].description)
    args = parser.parse_args(argv)
    changes = {name: getattr(args, name) for name in _SETTINGS if getattr(args, name) is not None}
    secrets.remember(changes)
    return 0 if sync_with_trials(Path(args.output_dir), changes, args.timeout) else 1
