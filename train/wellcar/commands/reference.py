"""The settings, described from their models: as `--help`, and as the reference page in docs/."""

import textwrap
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from wellcar.settings.schema import RecipeSettings, RunSettings, Settings, TrackingSettings
from wellcar.settings.values import short_name
from wellcar.tasks.catalogue import BUILT_IN, settings_class

_PAGE = """\
# Settings reference

Generated from the settings models by `python -m wellcar.commands.reference > docs/settings.md`.
[Jobs](jobs.md) says how to give them. A task may choose its own defaults for those that you leave out.
"""


def settings_help(command: str) -> str:
    lines = [f"usage: wellcar {command} --train DATA [--setting VALUE ...] [--channel NAME=PATH ...]"]
    for title, fields in _groups():
        lines += ["", f"{title}:"]
        for name, field in fields.items():
            default = _default(field)
            text = _description(field) + (f" [{default}]" if default else "")
            lines.append(
                textwrap.fill(text, 110, initial_indent=f"  --{short_name(name):<21} ", subsequent_indent=" " * 26)
            )
    return "\n".join(lines)


def settings_page() -> str:
    lines = [_PAGE.rstrip()]
    for title, fields in _groups():
        lines += ["", f"## {title}", "", "| setting | default | meaning |", "|---|---|---|"]
        for name, field in fields.items():
            default, meaning = _default(field), _description(field).replace("|", "&#124;")
            lines.append(f"| `{short_name(name)}` | {default and f'`{default}`'} | {meaning} |")
    return "\n".join(lines)


def _groups() -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    yield "What is trained", RecipeSettings.model_fields
    yield "Data, length, folders and machines", RunSettings.model_fields
    yield "Tracking", TrackingSettings.model_fields
    for task in BUILT_IN:
        shared, fields = Settings.model_fields, settings_class(task).model_fields
        changed = {
            name: field for name, field in fields.items() if name not in shared or repr(shared[name]) != repr(field)
        }
        yield f"The {task} task", changed


def _description(field: FieldInfo) -> str:
    text = field.description or "As above."
    choices = [f"`{choice}`" for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
    return text if all(choice in text for choice in choices) else f"{text} One of {', '.join(choices)}."


def _default(field: FieldInfo) -> str:
    value = field.get_default(call_default_factory=True)
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


if __name__ == "__main__":
    print(settings_page())
