"""Fit names and values to a tracker's rules."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

_LONGEST = 250
_ILLEGAL = re.compile(r"[^/\w.\- ]")


@functools.lru_cache(maxsize=4096)
def legal(name: str) -> str:
    """A name that MLflow and AzureML accept: a tidy relative path of letters, digits and `_.- /`.

    A name that has to change gets a digest of its own spelling. So two never become one, and no table of who came
    first has to survive a restart.
    """
    parts = [part for part in _ILLEGAL.sub("_", name).split("/") if part not in ("", ".", "..")]
    tidy = re.sub(r"^\.\.", "__", "/".join(parts))
    if tidy == name and 0 < len(name) <= _LONGEST:
        return name
    return f"{tidy[: _LONGEST - 9]}_{digest(name, 8)}"


def digest(name: str, length: int) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:length]


def text(value: Any) -> str:
    spelled = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return spelled.encode(errors="replace").decode()  # A path that is not UTF-8 leaves lone surrogates.


def fitted(values: Mapping[str, Any], longest: int) -> dict[str, str]:
    return {legal(name): text(value)[:longest] for name, value in values.items()}
