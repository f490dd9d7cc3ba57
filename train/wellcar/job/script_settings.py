"""Which names are wellcar's when a job runs a script, and which words reach the script as they are."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from wellcar.job import secrets
from wellcar.job.errors import UserError
from wellcar.job.tracking_settings import TrackingSettings
from wellcar.job.values import canonical, literal

PLACES = (
    *("config", "script", "source_dir", "train", "validation", "test", "init_from"),
    *("output_dir", "model_dir", "checkpoint_dir"),
)
RESERVED = (
    *PLACES,
    *("script_args", "fresh", "processes", "hosts", "host_rank", "master_addr", "master_port"),
    *("stop_timeout", "stall_timeout", "peer_timeout", "join_timeout"),
    *TrackingSettings.model_fields,
)


def is_reserved(name: str) -> bool:
    return canonical(name) in (*RESERVED, "no_fresh", "no_log_to_parent")


def read_words(raw: Any) -> list[str]:
    """`script_args` is a list, however a platform quoted it, or text that is split as a shell would."""
    if raw is True:
        raise UserError("Setting script_args needs a value. Or put the script's own arguments after --.")
    value = literal(raw)
    if isinstance(value, list | tuple | None):
        words = [str(word) for word in value or ()]
    else:
        try:
            words = shlex.split(value if isinstance(value, str) and raw.startswith('"') else str(raw))
        except ValueError:
            raise UserError("Setting script_args has a quote that is not closed. Close it, or give a list.") from None
    secrets.remember(named_words(words))
    return words


def named_words(words: Sequence[str]) -> dict[str, str]:
    """What looks like a name with a value: `--name value`, `--name=value` and Hydra's `name=value`."""
    pairs = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        name, equals, value = word.partition("=")
        if equals or (word.startswith("-") and not following.startswith("--")):
            pairs[name.lstrip("-+")] = value if equals else following
    return pairs


def fill(words: Sequence[str], places: Mapping[str, str]) -> list[str]:
    """Replace each `{name}` that names a place. Other braces, as in JSON or `${name}`, stay."""
    return [re.sub(r"(?<!\$)\{([^{}]+)\}", lambda match: places.get(match[1], match[0]), word) for word in words]
