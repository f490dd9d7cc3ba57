"""Split a command line into raw values, and tell wellcar's names from a script's own words."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from wellcar.base import secrets
from wellcar.base.errors import UserError
from wellcar.settings.schema import TrackingSettings
from wellcar.settings.values import canonical, literal, merge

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
COMMAND = "wellcar_command"
# Each is ours only with the prefix, since a script may have a flag of the bare name.
PREFIXED = {
    COMMAND: COMMAND,
    **{f"wellcar_{name}": f"wellcar_{name}" for name in ("auto_resume", "prove_resume", "metric_patterns", "restarts")},
    **{f"wellcar_{name}": name for name in ("checkpoint_every", "keep_checkpoints")},
}
_NEGATED = ("fresh", "log_to_parent", "wellcar_auto_resume", "wellcar_prove_resume")
_SWITCHES = (*_NEGATED, "wandb_offline", "wandb_anonymous")
_BOOLEANS = {"true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "0", "1", "0.0", "1.0", "none"}


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any] = field(default_factory=dict)
    """Names as they were spelled. A flag with no value is True."""
    channels: dict[str, str] = field(default_factory=dict)
    words: list[str] | None = None
    """Those after `--`. They are among the values too, as `script_args`."""
    joined: frozenset[str] = frozenset()
    """The names that were written `--name=value`."""
    typed: list[str] = field(default_factory=list)
    """All of a script's own words before `--`, if names and values cannot say them: `-b 8`, lists, repeated flags."""
    stray: str | None = None
    """What is wrong with the command line, unless it is a script's."""


class _Flag(NamedTuple):
    name: str | None
    """None for a word that belongs to no flag."""
    value: Any
    words: list[str]


def parse_arguments(argv: Sequence[str], lenient: bool = False) -> Arguments:
    """`lenient` is for a caller that learns only later whether there is a script."""
    flags = list(_flags(argv))
    given: list[dict[str, Any]] = []
    channels: dict[str, str] = {}
    stray, words = None, None
    for flag in flags:
        if flag.name is None:
            stray = stray or _stray(flag.value, after=next(iter(given[-1])) if given else None)
        elif flag.name == "channel":
            channel, _, location = str(flag.value).partition("=")
            if not channel or not location:
                raise UserError("--channel takes NAME=PATH, as in --channel extra=data/extra.")
            channels[channel] = location
        else:
            given.append({flag.name: flag.value})
            words = flag.value if flag.words == ["--"] else words
    if stray and not lenient:
        for_script = any(flag.name == "script" for flag in flags)
        raise UserError(f"{stray} To give the script words as they are, put them after --." if for_script else stray)
    own = [flag for flag in flags if flag.name is None or not (flag.name == "channel" or is_reserved(flag.name))]
    repeats = any(count > 1 for count in Counter(flag.name for flag in own).values())
    return Arguments(
        values=merge(*given),
        channels=channels,
        words=words,
        joined=frozenset(flag.name for flag in own if flag.name and "=" in flag.words[0]),
        typed=[word for flag in own for word in flag.words] if stray or repeats else [],
        stray=stray,
    )


def _flags(argv: Sequence[str]) -> Iterator[_Flag]:
    words = list(argv)
    for_script = any(word.partition("=")[0] == "--script" for word in words)
    while words:
        word = words.pop(0)
        name, equals, text = word[2:].partition("=")
        if word == "--":
            yield _Flag("script_args", words, [word])
            return
        if not word.startswith("--"):
            yield _Flag(None, word, [word])
        elif equals:
            yield _Flag(name, text, [word])
        elif words and _takes(canonical(name), words[0], for_script):
            yield _Flag(name, words[0], [word, words.pop(0)])
        else:
            yield _Flag(name, True, [word])


def _takes(name: str, word: str, for_script: bool) -> bool:
    """In `--script train.py --fresh lr=1`, the last word is the script's."""
    if for_script and is_reserved(name) and name.removeprefix("no_") in _SWITCHES:
        return str(literal(word)).lower() in _BOOLEANS
    return not word.startswith("--") or name == "script_args"


def wants_help(argv: Sequence[str]) -> bool:
    """A `--help` after `--` is the script's."""
    return not {"--help", "-h"}.isdisjoint(takewhile("--".__ne__, argv))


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


def is_reserved(name: str) -> bool:
    return canonical(name) in (*RESERVED, *PREFIXED, *(f"no_{switch}" for switch in _NEGATED))


def reserved_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are ours even beside a script, under the names of their settings."""
    return {PREFIXED.get(canonical(name), name): value for name, value in values.items() if is_reserved(name)}


def read_words(raw: Any, setting: str = "script_args") -> list[str]:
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
            raise UserError(f"Setting {setting} has a quote that is not closed. Close it, or give a list.") from None
    secrets.remember(named_words(with_shell_text(words)))
    return words


def shell_words(text: str) -> list[str]:
    """The words of a shell's text, near enough to find the names and files in it."""
    words = []
    for line in text.replace("\r\n", "\n").replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(re.sub(r"(^|\s)#.*", "", line), posix=True, punctuation_chars=";&|<>")
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words += list(lexer)
        except ValueError:
            words += [word.strip("\"'") for word in line.split()]
    return words


def with_shell_text(words: Sequence[str]) -> list[str]:
    """The words, with the text of a `bash -c` split into its own."""
    split: list[str] = []
    for word in words:
        is_text = len(split) > 1 and re.fullmatch(r"-[a-z]*c", split[-1]) and any(map(is_shell, split))
        split += shell_words(word) if is_text else [word]
    return split


def is_shell(program: str) -> bool:
    return program.rpartition("/")[2] in ("sh", "bash", "dash", "zsh", "ksh")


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
