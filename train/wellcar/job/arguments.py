"""Split a command line into raw values, without knowing which settings exist."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from wellcar.job.errors import UserError
from wellcar.job.values import canonical, merge


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any] = field(default_factory=dict)
    """Names as they were spelled. A flag with no value is True."""
    channels: dict[str, str] = field(default_factory=dict)


def parse_arguments(argv: Sequence[str]) -> Arguments:
    given: list[dict[str, Any]] = []
    channels: dict[str, str] = {}
    words = list(argv)
    while words:
        word = words.pop(0)
        if word == "--":
            given.append({"script_args": words})
            break
        if not word.startswith("--"):
            problem = _stray(word, after=next(iter(given[-1])) if given else None)
            for_script = any(item.partition("=")[0] == "--script" for item in argv)
            raise UserError(
                f"{problem} To give the script words as they are, put them after --." if for_script else problem
            )
        name, equals, text = word[2:].partition("=")
        follows = words and (not words[0].startswith("--") or canonical(name) == "script_args")
        value = text if equals else words.pop(0) if follows else True
        if name != "channel":
            given.append({name: value})
            continue
        channel, _, location = str(value).partition("=")
        if not channel or not location:
            raise UserError("--channel takes NAME=PATH, as in --channel extra=data/extra.")
        channels[channel] = location
    return Arguments(merge(*given), channels)


def with_job_file(argv: Sequence[str]) -> list[str]:
    """A first word that is named like a job file is one."""
    named = argv and not argv[0].startswith("-") and argv[0].lower().endswith((".yaml", ".yml", ".json"))
    return ["--config", *argv] if named else list(argv)


def _stray(word: str, after: str | None) -> str:
    if "=" in word:
        name = word.partition("=")[0].lstrip("-")
        return f"Settings start with two dashes: write --{name}=VALUE."
    if after:
        # The word itself is left out: it may be the second half of a secret.
        return f"--{after} is followed by more than one word. Quote a value that has spaces; join a list with commas."
    return f"Unexpected argument {word!r}. Settings are written --name VALUE, as in --train data.csv or --config FILE."
