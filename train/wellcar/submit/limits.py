"""Check a CreateTrainingJob request against botocore's service model.

botocore checks types and lower bounds. Upper bounds, patterns and choices are in its model too, but only the service
applies them, after the data has been uploaded.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import botocore.session
from botocore.validate import ParamValidator

from wellcar.base.errors import UserError

# The model's patterns are Java's. These are its character classes that `re` lacks.
_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": r"\s", r"\p{Alnum}": "a-zA-Z0-9"}


@cache
def _request_shape() -> Any:
    model = botocore.session.get_session().get_service_model("sagemaker")
    return model.operation_model("CreateTrainingJob").input_shape


def most_hyperparameters() -> int:
    return int(_request_shape().members["HyperParameters"].metadata["max"])


def hyperparameters_fit(values: Mapping[str, str]) -> bool:
    return not any(_faults(values, _request_shape().members["HyperParameters"], "HyperParameters"))


def check_request(request: dict[str, Any]) -> None:
    report = ParamValidator().validate(request, _request_shape())
    faults = report.generate_report().splitlines() or list(_faults(request, _request_shape(), ""))
    if faults:
        raise UserError("SageMaker would refuse this request. " + "\n".join(faults))


def _faults(value: Any, shape: Any, path: str) -> Iterator[str]:
    """Values are left out of the messages, since they may be secret."""
    if shape.type_name == "structure":
        for name, member in value.items():
            yield from _faults(member, shape.members[name], f"{path}.{name}".lstrip("."))
        return
    size = len(value) if isinstance(value, str | list | tuple | Mapping) else value
    if "max" in shape.metadata and size > shape.metadata["max"]:
        unit = {"string": " characters", "list": " items", "map": " entries"}.get(shape.type_name, "")
        yield f"{path}: {size}{unit}, but the limit is {shape.metadata['max']}."
    elif shape.type_name == "string":
        yield from _text_faults(value, shape, path)
    elif shape.type_name == "list":
        for index, member in enumerate(value):
            yield from _faults(member, shape.member, f"{path}[{index}]")
    elif shape.type_name == "map":
        for name, member in value.items():
            yield from _faults(name, shape.key, f"{path}, the name {name!r}")
            yield from _faults(member, shape.value, f"{path}.{name}")


def _text_faults(value: str, shape: Any, path: str) -> Iterator[str]:
    if shape.enum and value not in shape.enum:
        near = difflib.get_close_matches(value, shape.enum, n=3, cutoff=0)
        yield f"{path}: {value} is unknown. The nearest are {', '.join(near)}. If it is new, upgrade botocore."
    if pattern := shape.metadata.get("pattern"):
        translated = re.sub(r"\\p\{\w+\}", lambda name: _CLASSES.get(name[0], r"\s\S"), pattern)
        if not re.fullmatch(translated, value):
            yield f"{path} must match {pattern}"
