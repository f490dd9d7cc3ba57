"""Tell images, arrays and plain text by their files' names. This imports nothing heavy."""

import re
from pathlib import Path

# Pillow cannot read HEIC. It counts as an image so that such a file is named, and not passed over.
IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[pgb]m|hei[cf])(?![.\w])")
_ARRAY_NAME = re.compile(r"(?i)(\.np[yz]|[-.]idx\d(-\w+)?(\.gz)?)$")
_TEXT_NAME = re.compile(r"(?i)\.(txt|text|md|rst)(\.gz)?$")
_NOTE_NAME = re.compile(r"(?i)(readme|licen[cs]e|mltable)(\..*)?")


def is_image(path: Path) -> bool:
    return bool(IMAGE_NAME.fullmatch(path.suffix))


def is_array_file(path: Path) -> bool:
    return bool(_ARRAY_NAME.search(path.name))


def is_plain_text(path: Path) -> bool:
    return bool(_TEXT_NAME.search(path.name))


def is_note(path: Path) -> bool:
    return bool(_NOTE_NAME.fullmatch(path.name))
