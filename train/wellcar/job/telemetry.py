"""Third-party telemetry is off unless the user has turned it on."""

import os

_OFF = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def switch_off_telemetry() -> None:
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)
