"""Tell the task from the training data. The supervisor calls this, so it loads no torch.

It looks at file names and the start of one file, and answers `tabular` whenever it is in doubt.
"""

import contextlib
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wellcar.base.errors import UserError
from wellcar.base.text import skim
from wellcar.data import kinds
from wellcar.data.notices import unsaid
from wellcar.data.tables.settings import TableSettings
from wellcar.job.channel import Channel
from wellcar.settings.stream import STREAMING_TASK
from wellcar.settings.values import validate
from wellcar.tasks import label_lists
from wellcar.tasks.catalogue import settings_class

_TELLING_SETTINGS = {
    "image": ("image_size", "image_column", "augment"),
    "text": ("text_columns",),
    "lm": ("lora_rank", "pack", "adapter_only", "quantize", "record_fields"),
}
_CHAT_KEYS = (
    {"messages"},
    {"conversations"},
    {"prompt", "completion"},
    {"instruction", "output"},
    {"instruction", "response"},
    {"prompt", "chosen"},
)
_DOCUMENT_KEYS = {"text", "id", "url", "title", "source", "meta", "metadata", "timestamp"}
_ID = re.compile(r"(?i)(.*[ _-])?(id|idx|index|uuid|url)|unnamed.*|(?-i:.*[a-z]I[dD])")
_LIST = re.compile(r"""(^|[,;\t])"?\[['"\d]""", re.MULTILINE)
# Data for the text task, unless a setting asks for the tabular one. The text task refuses the second by name.
_SCORED_TEXT, _SEQUENCES = "scored text", "sequences"
_MOST_COLUMNS = 8
_SAMPLE = 1 << 15
# Chinese, Japanese and Thai have no spaces between words. About two characters make one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|(?<!\S)\W?[^\W\d_]")


def detect_task(train: Channel, values: Mapping[str, Any]) -> str:
    """`values` are the raw settings, under their canonical names."""
    for task, names in _TELLING_SETTINGS.items():
        if any(name in values for name in names):
            return task
    task = _from_data(train, values)
    several_labels = "label_separator" in values or str(values.get("problem")).strip('"') == "multi_label"
    return "text" if several_labels and task != "image" else task


def _from_data(train: Channel, values: Mapping[str, Any]) -> str:
    target = None if values.get("target") in (None, "None", "null") else str(values["target"]).strip('"')
    if train.streamed:
        return "tabular" if target else STREAMING_TASK
    # Whatever is wrong with the data, the task's own reader says it better.
    with contextlib.suppress(UserError, ValueError, zipfile.BadZipFile, *kinds.UNPACK_ERRORS):
        files = [file for file in train.files() if not kinds.is_note(file)] or train.files()
        if 2 * sum(kinds.is_image(file) or kinds.is_array_file(file) for file in files) > len(files):
            return "image"
        if files:
            documents = target is None and all(map(kinds.is_plain_text, files))
            reading = validate(TableSettings, {"encoding": values.get("encoding")})
            found = _from_file(max(files[:100], key=lambda file: file.stat().st_size), target, documents, reading)
            if found in (_SCORED_TEXT, _SEQUENCES):
                return "tabular" if _asks_for_tabular(values) else "text"
            return found
    return "tabular"


def _asks_for_tabular(values: Mapping[str, Any]) -> bool:
    own = settings_class("tabular").model_fields.keys() - settings_class("text").model_fields.keys()
    return bool(own & values.keys()) or str(values.get("model")).strip('"') == "mlp"


def _from_file(file: Path, target: str | None, documents: bool, reading: TableSettings) -> str:
    start = _start(file, reading.encoding)
    lines = [line for line in start.splitlines() if line.strip()]
    wordy = 4 * sum(count_words(field) >= 4 for field in re.split(r"[,;|\t\n]", start)) > len(lines)
    if documents and not start.lstrip().startswith(('{"', "[{")) and _is_document(lines):
        return "lm"
    # Loading the table reader takes longer than all the rest, and most tables can be told without it.
    if start.startswith("PAR1") or start.lstrip().startswith(("{", "[")) or wordy or kinds.IMAGE_NAME.search(start):
        return _from_table(file, target, reading)
    if _LIST.search(start) and _from_table(file, target, reading) == _SEQUENCES:
        return _SEQUENCES
    return "tabular"


def _start(file: Path, encoding: str | None) -> str:
    with file.open("rb") as raw:
        stream = kinds.unpacked(raw)
        data = stream.read(_SAMPLE)
        if data.startswith(kinds.ZIP):
            book = zipfile.ZipFile(stream)
            parts = [name for name in ("xl/sharedStrings.xml", "xl/worksheets/sheet1.xml") if name in book.namelist()]
            return skim(re.sub(rb"(<[^>]*>)+", b"\n", book.open(parts[0]).read(_SAMPLE)), "utf-8") if parts else ""
        return "PAR1" if data.startswith(kinds.PARQUET) else skim(data + stream.readline(_SAMPLE), encoding)[:_SAMPLE]


def _is_document(lines: Sequence[str]) -> bool:
    """Mostly words, and no separator that every line has equally often."""
    text, whole = "\n".join(lines), lines[:-1]
    if 4 * sum(map(str.isdigit, text)) > sum(map(str.isalpha, text)) or not count_words(text):
        return False
    if len(whole) < 3:
        return True
    counts = [[line.count(separator) for line in whole] for separator in ",;\t| "]
    tabbed = all("\t" in line.strip() for line in whole)
    return not tabbed and not any(each[-1] and each.count(each[-1]) >= 0.9 * len(each) for each in counts)


def _from_table(file: Path, target: str | None, reading: TableSettings) -> str:
    from wellcar.data.tables.cells import as_text
    from wellcar.data.tables.names import find_target
    from wellcar.data.tables.reader import read_table

    with unsaid():
        table = next(read_table(file, target=target, settings=reading))
        names = set(table.column_names)
        keys = {name.lower() for name in names}
        if target is None and (any(chat <= keys for chat in _CHAT_KEYS) or {"text"} <= keys <= _DOCUMENT_KEYS):
            return "lm"
        if len(names) > _MOST_COLUMNS:
            return "tabular"
        columns = {name: as_text(table[name].slice(0, 500)).to_pylist() for name in names}
        if len(names) <= 3 and any(_names_images(cells, file.parent) for cells in columns.values()):
            return "image"
        labels = columns.pop(find_target(table, target))
    features = [cells for name, cells in columns.items() if not _ID.fullmatch(name)]
    if features and all(map(is_prose, features)):
        if _are_classes(labels):
            return "text"
        # An id that repeats, such as a product's, is a category, and may tell a quantity better than the text does.
        repeating = any(1 < len(set(cells)) <= len(cells) / 2 for name, cells in columns.items() if _ID.fullmatch(name))
        return "tabular" if repeating else _SCORED_TEXT
    if label_lists.is_tagging(labels, features) or (any(map(is_prose, features)) and _is_free_text(labels)):
        return _SEQUENCES
    return "tabular"


def _is_free_text(labels: Sequence[str | None]) -> bool:
    distinct = set(filter(None, labels))
    are_lists = label_lists.are_bracketed(distinct) or label_lists.find_separator(distinct)
    return is_prose(labels) and len(distinct) > max(20, 0.9 * len(labels)) and not are_lists


def _names_images(cells: Sequence[str | None], folder: Path) -> bool:
    paths = [folder / cell.replace("\\", "/") for cell in cells[:5] if cell and kinds.IMAGE_NAME.search(cell)]
    return any(path.is_file() for path in paths)


def _are_classes(labels: Sequence[str | None]) -> bool:
    distinct = {label for label in labels if label}
    return len(distinct) <= 20 or not all(re.fullmatch(r"[-+\d.,e]+", label) for label in distinct)


def count_words(text: str) -> int:
    """Words that start with a letter and follow white space, so that `a,b,c` is one."""
    return len(_WORD.findall(text))


def is_prose(cells: Sequence[str | None]) -> bool:
    """Whether the cells have several words each, and are too varied to be categories."""
    texts = [cell[:500] for cell in cells if cell]
    return sum(map(count_words, texts)) >= 4 * len(texts) > 0 and 2 * len(set(texts)) > len(texts)
