"""Load a page's template, so that users' text stays text and secrets stay out."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wellcar.base.secrets import scrub
from wellcar.report.numbers import duration, figure

if TYPE_CHECKING:
    import jinja2


def load_template(file: Path, filters: Mapping[str, Callable[..., Any]]) -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: scrub(value) if type(value) is str else value,
    )
    environment.filters |= {"figure": figure, "duration": duration, **filters}
    return environment.from_string(file.read_text(encoding="utf-8"))
