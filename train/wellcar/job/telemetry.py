"""What other libraries send or fetch unasked is off, unless the user has turned it on."""

import contextlib
import os
from collections.abc import Iterator

# transformers otherwise downloads and runs native code from the Hub, when a model first changes mode on a GPU.
_HUB_KERNELS = "USE_HUB_KERNELS"
_OFF = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    _HUB_KERNELS: "NO",
}


def switch_off_telemetry() -> None:
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)


def hub_kernels_wanted() -> bool:
    return os.environ.get(_HUB_KERNELS, "NO").upper() in ("1", "ON", "YES", "TRUE")


@contextlib.contextmanager
def no_hub_kernels_unasked() -> Iterator[None]:
    """For building a model in the user's own process, whose variables are left as they were."""
    if _HUB_KERNELS in os.environ:
        yield
        return
    os.environ[_HUB_KERNELS] = "NO"
    try:
        yield
    finally:
        os.environ.pop(_HUB_KERNELS, None)
