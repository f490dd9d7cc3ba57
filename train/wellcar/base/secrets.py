"""Recognise secrets, and keep them out of everything that is written."""

import hashlib
import json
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
# What makes a `key` or a `token` a credential whatever its value.
_CREDENTIAL_BEFORE = {"api", "access", "private", "auth", "bearer", "refresh", "sas", "hf", "hub", "huggingface"}
# Random text keeps changing between digits and letters, or to upper case. Names and paths seldom do.
_CHANGE = re.compile(r"(?=[a-zA-Z]\d|\d[a-zA-Z]|[a-z][A-Z])")
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")
_IN_URL = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?:(?<=[?&]sig=)|(?<=token=)|(?<=signature=)|(?<=password=))[^&\s'\"]+", re.IGNORECASE
)
# The same without `eos_token=</s>` and its like.
_SURELY_IN_URL = re.compile(r"(?i)(?<=://)[^/\s@]+(?=@)|([?&][\w-]*(?:sig|token|signature)=|password=)[^&\s'\"]+")
# Replacing a shorter value wherever it occurs would mangle ordinary text.
_SHORTEST = 4
_known: dict[str, bool] = {}
"""Each secret, and whether it surely is one."""


def is_secret(name: str) -> bool:
    """Whether a value of this name is hidden. It errs towards yes, and stored jobs' fingerprints depend on it."""
    words = _words(name)
    if _names_a_secret(words):
        return True
    return bool(words) and words[-1] in _AT_THE_END and not _HARMLESS_BEFORE.intersection(words[-2:-1])


def _is_surely_secret(name: str, value: Any) -> bool:
    """Unlike `loss_key mse_loss` and `n_pass 3`, which are only hidden to be safe."""
    words, text = _words(name), str(value).strip("\"'")
    if _names_a_secret(words) or _CREDENTIAL_BEFORE.intersection(words[-2:-1]):
        return True
    return len(_CHANGE.findall(text)) > 4 if words[-1] in ("key", "token") else not _NUMBER.fullmatch(text)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD_BREAK.split(name) if word]


def _names_a_secret(words: list[str]) -> bool:
    return bool(_ANYWHERE.intersection(words)) or words[-2:] == ["connection", "string"] or "api_key" in "_".join(words)


def remember(values: Mapping[str, Any], shortest: int = _SHORTEST) -> None:
    """Note the secrets among `values`, so that `scrub` finds them in any later text."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            remember(value, shortest)
        elif is_secret(str(name)):
            text = str(value).strip("\"'")
            if len(text) >= shortest and text.lower() not in ("true", "false", "none", "null"):
                _known[text] = _known.get(text) or _is_surely_secret(str(name), text)
        elif isinstance(value, str):
            # A mapping can arrive as JSON or as Python's repr, before any type says that it is one.
            remember(dict(re.findall(r"""["']([\w.-]+)["']\s*:\s*["']([^"']+)["']""", value)), shortest)


def remember_environment(environ: Mapping[str, str]) -> None:
    # PWD is the working folder, and variables such as USE_AUTH hold short words.
    remember({name: value for name, value in environ.items() if name != "PWD"}, shortest=12)


def scrub(text: str, doubtful: bool = True) -> str:
    """Without `doubtful`, only what surely is a secret is hidden. That suits a metric's name."""
    for secret in sorted(_known, key=len, reverse=True):
        if _known[secret]:
            text = text.replace(secret, HIDDEN)
        elif doubtful and secret in text:
            # `--score_key val_loss` must not spoil the line `## val_loss ##: 0.5`.
            text = re.sub(rf"{re.escape(secret)}(?![^#\r\n]{{0,250}} ##:)", HIDDEN, text)
    return _IN_URL.sub(HIDDEN, text) if doubtful else _SURELY_IN_URL.sub(rf"\1{HIDDEN}", text)


def redact(value: Any, doubtful: bool = True) -> Any:
    """A copy of nested settings. With `doubtful`, it is safe to print or store."""

    def hides(name: str, item: Any) -> bool:
        return is_secret(name) and not isinstance(item, bool | None) and (doubtful or _is_surely_secret(name, item))

    if isinstance(value, Mapping):
        return {name: HIDDEN if hides(str(name), item) else redact(item, doubtful) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, doubtful) for item in value]
    return scrub(value, doubtful) if isinstance(value, str) else value


def seal(name: str, value: Any) -> str:
    """Tells two hidden values apart. It confirms a right guess, though slowly, so a sure secret gets none."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.pbkdf2_hmac("sha256", text.encode(), name.encode(errors="replace"), 200_000, 4).hex()
