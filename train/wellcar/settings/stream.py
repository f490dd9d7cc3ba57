"""The setting `stream`: which channels it names, and who can have it."""

from collections.abc import Mapping
from typing import Any

from wellcar.base.errors import UserError
from wellcar.settings.schema import Settings
from wellcar.settings.values import canonical, short_name, validate

STREAM, CACHE = "wellcar_stream", "wellcar_stream_cache"
STREAMING_TASK = "lm"


def setting_of(name: str) -> str | None:
    """STREAM or CACHE, if `name` is one of their spellings."""
    field = f"wellcar_{short_name(canonical(name).removeprefix('no_'))}"
    return field if field in (STREAM, CACHE) else None


def has_prefix(name: str) -> bool:
    """Without it, the name may be a task's or a script's own."""
    return canonical(name).removeprefix("no_").startswith("wellcar_")


def read_stream(values: Mapping[str, Any]) -> Settings:
    """`stream` and `stream_cache`, in whichever spelling they are among the raw values."""
    return validate(Settings, {name: value for name, value in values.items() if setting_of(name)})


def stream_names(settings: Settings) -> list[str]:
    given = settings.wellcar_stream
    return sorted(set(given)) if isinstance(given, list) else ["train"] if given else []


def check_task_streams(task: str, settings: Settings) -> None:
    """`task` is a built-in one."""
    if stream_names(settings) and task != STREAMING_TASK:
        raise UserError(
            f"Setting stream is for {STREAMING_TASK} and for a Task of your own, but the {task} task reads all of its "
            f"data before it trains. Leave out stream, or give --task {STREAMING_TASK}."
        )


def check_script_has_none(values: Mapping[str, Any]) -> None:
    for name in values:
        if setting_of(name) and has_prefix(name):
            raise UserError(
                f"Setting {name} is for {STREAMING_TASK} and for a Task of your own. A script reads its channels by "
                "itself: leave the setting out. On SageMaker, a FastFile channel needs no download."
            )
