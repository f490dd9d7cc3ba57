"""What a tracker is, and how names are fitted to its rules."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from wellcar.settings.schema import TrackingSettings

_LONGEST = 250
_ILLEGAL = re.compile(r"[^/\w.\- ]")


class Point(NamedTuple):
    name: str
    value: Any
    """A finite float. In `log_histograms`, a mapping of `counts`, `low` and `high`."""
    step: int
    time: int
    """Epoch milliseconds. A point that is sent again keeps its time."""


@dataclass(frozen=True)
class RunInfo:
    id: str
    """The same on every restart of the job, on any machine."""
    name: str
    started: int
    """When the run first started, in epoch milliseconds."""
    resumed: bool
    """The tracker may have heard of this run before."""
    output: Path
    settings: TrackingSettings
    warn: Callable[[str], None]
    """Show a message in the job's log, once."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """A built-in tracker's part of the plan."""
    live: Any = None
    """A run object that the user handed in. It is never ended."""


class Tracker:
    """Override what your tracker can take. A method may block, and is called again later if it raises."""

    batch_size = 1000
    """The most points in one call."""
    longest_series: int | None = None
    """The most points that one metric can hold. A series is thinned from half of that on."""
    buffers = False
    """Points are safe only once `close` has returned. After a kill, all that `held` does not cover is sent again."""

    def __init__(self, run: RunInfo) -> None:
        self.run = run

    def open(self) -> Mapping[str, str]:
        """Find or create the run. Return what `wellcar.tracked_run` should give; `link` says how to open it."""
        return {}

    def metric_name(self, name: str) -> str:
        """The name that this tracker knows a metric by."""
        return name

    def held(self) -> Mapping[str, int]:
        """After a restart: the last step that the tracker has for each metric. Points up to it are not sent."""
        return {}

    def log_params(self, params: Mapping[str, Any]) -> None:
        """All params, flat. Called again when one is added or changes."""

    def log_tags(self, tags: Mapping[str, str]) -> None:
        """All tags. Called again when one is added or changes."""

    def log_metrics(self, points: Sequence[Point]) -> None:
        """A batch of points, in the order in which they were logged."""

    def log_histograms(self, points: Sequence[Point]) -> None:
        """The histograms of `wandb_watch`."""

    def log_artifact(self, path: Path, role: str) -> None:
        """A file or a folder, whose role is `file`, `model` or `checkpoint`."""

    def set_status(self, status: str, message: str, time: int) -> None:
        """`running`, `finished`, `failed` or `killed`. Points and artifacts may still follow."""

    def close(self) -> None:
        """Everything has been handed over."""

    def is_refusal(self, error: Exception) -> bool:
        """Whether trying again is pointless, so that the job need not wait for its deadline."""
        return isinstance(error, _MISTAKES) and not isinstance(error, OSError)


_MISTAKES = (AttributeError, ImportError, LookupError, NameError, SyntaxError, TypeError, ValueError)


def error_text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # azureml-core's errors cannot print a reply that has no details.
        return f"{getattr(error, 'status_code', '')} {getattr(error, 'message', '')}"


def http_status(error: Exception) -> int:
    """Each client keeps it in another place. It is 0 if there is none."""
    if hasattr(error, "get_http_status_code"):
        return int(error.get_http_status_code())
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", 0)
    return status if isinstance(status, int) else 0


def is_http_refusal(error: Exception) -> bool:
    status = http_status(error)
    return 400 <= status < 500 and status not in (408, 429)


@functools.lru_cache(maxsize=4096)
def legal(name: str, longest: int = _LONGEST) -> str:
    """A name that MLflow and AzureML accept: a tidy relative path of letters, digits and `_.- /`.

    A name that has to change gets a digest of its own spelling. So two never become one, and no table of who came
    first has to survive a restart.
    """
    parts = [part for part in _ILLEGAL.sub("_", name).split("/") if part not in ("", ".", "..")]
    tidy = re.sub(r"^\.\.", "__", "/".join(parts))
    if tidy == name and 0 < len(name) <= longest:
        return name
    return f"{tidy[: longest - 9]}_{digest(name, 8)}"


def digest(name: str, length: int) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:length]


def text(value: Any) -> str:
    spelled = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return spelled.encode(errors="replace").decode()  # A path that is not UTF-8 leaves lone surrogates.


def fitted(values: Mapping[str, Any], longest: int, longest_name: int = _LONGEST) -> dict[str, str]:
    return {legal(name, longest_name): text(value)[:longest] for name, value in values.items()}
