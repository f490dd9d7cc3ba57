"""Read a job file, or a plain file of settings, in YAML or JSON."""

import functools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from wellcar.base.console import warn
from wellcar.base.errors import UserError
from wellcar.base.text import decode, find_encoding
from wellcar.settings.values import canonical, names_a_job, short_name

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
SECTIONS = ("image", "settings", "channels", "sweep", "docker", "sagemaker", "azureml")
PATH_SETTINGS = (
    *("train", "validation", "test", "output_dir", "model_dir", "checkpoint_dir"),
    *("script", "source_dir", "init_from", "resume_from"),
)
_warn_once = functools.cache(warn)  # A command may read its job file several times.


@dataclass(frozen=True)
class JobFile:
    path: Path
    values: dict[str, Any]
    """Raw settings, with paths made absolute. Scalars are the text that the file had."""
    channels: dict[str, str]
    sections: dict[str, Any]
    """`image`, `sweep` and each platform's section, as they stand in the file."""
    as_command: dict[str, Any]
    """The values, for a job that runs a command: its words and its `model` stay as they were written."""


def read_job_file(path: str | Path) -> JobFile:
    path = Path(path).expanduser().absolute()
    text = _read_text(path)
    if not text.strip():
        raise UserError(f"The config file {path} is empty. Check that it was saved or uploaded whole.")
    if text.lstrip().startswith("{"):
        # JSON is YAML, but for tabs between tokens, escaped surrogate pairs, and the comments that editors allow.
        text = re.sub(r"(\\ud[89ab]\w\w\\ud[c-f]\w\w)", lambda m: json.loads(f'"{m[1]}"'), text, flags=re.IGNORECASE)
        text = re.sub(r"(?m)^ *//.*", "", text.replace("\t", " "))
    loader = _Loader(text)
    try:
        entries = dict(_entries(path, _checked(path, loader.get_single_node()), loader))
        if not entries.keys() & {"settings", "channels"}:
            settings = {name: node for name, node in entries.items() if name not in SECTIONS}
        elif stray := [name for name in entries if name not in SECTIONS]:
            raise UserError(f"{path}: {stray[0]!r} is none of {', '.join(SECTIONS)}. Put settings under `settings`.")
        else:
            settings = dict(_entries(path, entries.get("settings"), loader))
        _check_spellings(path, settings)
        values = {name: _raw(node, loader, canonical(name) == "script_args") for name, node in settings.items()}
        commands = [name for name in settings if short_name(canonical(name)) == "command"]
        words = {name: _raw(settings[name], loader, words=True) for name in commands}
        channels = {name: _raw(node, loader) for name, node in _entries(path, entries.get("channels"), loader)}
        sections = {
            name: loader.construct_object(node, deep=True)
            for name, node in entries.items()
            if name in SECTIONS and name not in ("settings", "channels")
        }
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path}, line {line}: {error.problem}. Write YAML or JSON, indented with spaces, "
            "and put text that holds a colon or a backslash in single quotes."
        ) from None
    except RecursionError:
        raise UserError(f"{path} nests more than {MAX_DEPTH} levels deep.") from None
    for name, location in channels.items():
        if not isinstance(location, str) or not location:
            raise UserError(f"{path}: channel {name!r} must be one path or s3:// prefix.")
    named = {name: _beside(path, location) for name, location in channels.items()}
    values = {name: _anchored(path, name, value, named) for name, value in values.items()}
    as_command = values | words
    if isinstance(model := values.get("model"), str) and not values.get("script"):
        values["model"] = _anchored_model(path, model)
    return JobFile(path, values, named, sections, as_command)


def is_uri(location: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+:", location))


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `1e-4` is a number, while `no`, `007` and dates are text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a config file. Pass data as a channel.")
    encoding = find_encoding(data, "cp1252")
    text = decode(data, encoding, str(path), "Save it as UTF-8.").rstrip("\x1a\0")
    if bad := re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffd-\uffff]", text):
        raise UserError(f"{path}, line {text.count(chr(10), 0, bad.start()) + 1}: this is not text. Save it as UTF-8.")
    if not encoding.startswith("utf") and not text.isascii():
        _warn_once(f"{path} is not UTF-8: reading it as {encoding}. If that is wrong, save it as UTF-8.")
    # Editors leave tabs at line ends, and web pages put no-break spaces in the indent and after a name.
    text = re.sub(r"(?m)^([ \xa0]*[\w-]+:)\xa0+", r"\1 ", text)
    return re.sub(r"(?m)^[ \xa0]+", lambda m: " " * len(m[0]), re.sub(r"(?m)[ \t]+(?=\r?$)", "", text))


def _checked(path: Path, root: yaml.Node | None) -> yaml.Node | None:
    """Refuse repeated keys, and documents that aliases blow up."""
    stack, count = [(root, 0)], 0
    while stack:
        node, depth = stack.pop()
        count += 1
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise UserError(f"{path} nests more than {MAX_DEPTH} levels deep, or holds over {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, item in node.value:
                if str(key.value) in seen:
                    raise UserError(f"{path}, line {key.start_mark.line + 1}: {key.value!r} is set twice. Keep one.")
                seen.add(str(key.value))
                stack.append((item, depth + 1))
    return root


def _check_spellings(path: Path, settings: dict[str, yaml.Node]) -> None:
    seen: dict[str, str] = {}
    for name, node in settings.items():
        if (first := seen.setdefault(canonical(name), name)) != name:
            line = node.start_mark.line + 1
            raise UserError(f"{path}, line {line}: {name!r} is set twice, also as {first!r}. Keep one.")


def _entries(path: Path, node: yaml.Node | None, loader: _Loader) -> Iterator[tuple[str, yaml.Node]]:
    if node is None or node.tag.endswith(":null"):
        return
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{path}, line {node.start_mark.line + 1}: expected lines of `name: value`.")
    loader.flatten_mapping(node)
    for key, value in node.value:
        yield str(key.value).strip(), value


def _raw(node: yaml.Node, loader: _Loader, words: bool = False) -> Any:
    """A setting's own type decodes its text later, so that `run_name: 1.10` keeps its zero."""
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return node.value
    if words and isinstance(node, yaml.SequenceNode):
        # YAML reads a bare {model_dir} as a mapping.
        flat = [re.sub(r'^\{"(\w+)": null\}$', r"{\1}", _raw(item, loader) or item.value) for item in node.value]
        return json.dumps(flat)
    value = loader.construct_object(node, deep=True)
    return value if value is None else json.dumps(value, default=str)


def _anchored(file: Path, name: str, value: Any, channels: dict[str, str]) -> Any:
    key = canonical(name)
    if not isinstance(value, str) or not value:
        return value
    if key == "task" and ".py" in value:
        return _beside(file, value)
    if key in ("source_dir", "init_from") and value in channels:
        return value
    if key == "resume_from" and names_a_job(value) and not (file.parent / value).exists():
        return value
    return _beside(file, value) if key in PATH_SETTINGS else value


def _anchored_model(file: Path, model: str) -> str:
    """Other spellings may be a hub's names. The text is in the fingerprint, so it changes only if it must."""
    if not model.startswith(("./", "../")):
        return model
    beside = os.path.realpath(file.parent / model)
    return _beside(file, model) if os.path.exists(beside) and beside != os.path.realpath(model) else model


def _beside(file: Path, location: str) -> str:
    return location if is_uri(location) else str(file.parent / Path(location).expanduser())
