"""Recognise secrets, and keep them out of everything that is written."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "[hidden]"

_WORD_BREAK = re.compile(r"[^a-zA-Z0-9]+|(?<=[a-z])(?=[A-Z])")
_ANYWHERE = {"secret", "secrets", "password", "passwd", "passphrase", "credential", "credentials", "apikey"}
_AT_THE_END = {"token", "key", "pwd", "pass", "pat", "auth", "authorization", "sas", "dsn"}
# pad_token and label_key are ordinary settings, and a saved model needs their values.
_HARMLESS_BEFORE = {
    *("pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end", "stop", "per", "forward", "backward"),
    *("label", "text", "input", "output", "target", "image", "sort", "join", "group", "id", "primary", "metric"),
    *("split", "feature", "column", "prompt", "response", "answer", "special", "first", "last", "eot", "single"),
}
_IN_URL = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?:(?<=[?&]sig=)|(?<=token=)|(?<=signature=)|(?<=password=))[^&\s'\"]+", re.IGNORECASE
)
# Replacing a shorter value wherever it occurs would mangle ordinary text.
_SHORTEST = 4
_known: set[str] = set()


def is_secret(name: str) -> bool:
    words = [word.lower() for word in _WORD_BREAK.split(name) if word]
    if _ANYWHERE.intersection(words) or words[-2:] == ["connection", "string"] or "api_key" in "_".join(words):
        return True
    return bool(words) and words[-1] in _AT_THE_END and not _HARMLESS_BEFORE.intersection(words[-2:-1])


def remember(values: Mapping[str, Any], shortest: int = _SHORTEST) -> None:
    """Note the secrets among `values`, so that `scrub` finds them in any later text."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            remember(value, shortest)
        elif is_secret(str(name)):
            text = str(value).strip("\"'")
            if len(text) >= shortest and text.lower() not in ("true", "false", "none", "null"):
                _known.add(text)
        elif isinstance(value, str):
            # A mapping can arrive as JSON or as Python's repr, before any type says that it is one.
            remember(dict(re.findall(r"""["']([\w.-]+)["']\s*:\s*["']([^"']+)["']""", value)), shortest)


def remember_environment(environ: Mapping[str, str]) -> None:
    # PWD is the working folder, and variables such as USE_AUTH hold short words.
    remember({name: value for name, value in environ.items() if name != "PWD"}, shortest=12)


def scrub(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _IN_URL.sub(HIDDEN, text)


def redact(value: Any) -> Any:
    """A copy of nested settings that is safe to print or store."""
    if isinstance(value, Mapping):
        return {
            name: HIDDEN if is_secret(str(name)) and not isinstance(item, bool | None) else redact(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return scrub(value) if isinstance(value, str) else value
