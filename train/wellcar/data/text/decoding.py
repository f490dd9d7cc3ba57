"""Read a text file in whole lines, whatever its encoding and line ends."""

import codecs
import io
import re
from itertools import takewhile
from typing import IO, cast

from wellcar.base.errors import UserError
from wellcar.base.text import decode, find_encoding
from wellcar.data.notices import notice

MAX_LINE = 16 << 20
# So many fields of a code page in a row may happen to be valid UTF-8.
_BY_CHANCE = 3
_ADVICE = "Save the file as UTF-8, or name its encoding with --encoding."
# Half of a surrogate pair, which no sound text decodes to. It marks where the damage is.
_DAMAGE = "\udfff"
codecs.register_error("wellcar.mark", lambda error: (_DAMAGE, cast(UnicodeDecodeError, error).end))


class Lines:
    """Each line ends in `\\n`. `encoding` applies only to bytes that turn out not to be Unicode."""

    def __init__(self, stream: IO[bytes], file: str, encoding: str | None = None) -> None:
        start = stream.read(4096)
        stream.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
        self.file = file
        self.taken = self.last_count = 0
        first = find_encoding(start, encoding)
        self._wide = first if "\n".encode(first) != b"\n" else None
        self._given = encoding
        self._found: str | None = None
        # Latin-1 keeps every byte, so the real encoding can be chosen at the first one that is not ASCII,
        # however far into the file that is.
        self._stream = io.TextIOWrapper(stream, self._wide or "latin-1", "wellcar.mark")
        self._ahead = io.StringIO()

    def read(self, size: int) -> str:
        """At least one line, and about `size` characters. Empty at the end."""
        text = self._ahead.read(size) + self._ahead.readline() or self._more(size)
        self.last_count = text.count("\n")
        self.taken += self.last_count
        return text

    def unread(self, text: str) -> None:
        self._ahead = io.StringIO(text + self._ahead.read())
        self.taken -= text.count("\n")

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        if not (line := self._ahead.readline()):
            self._ahead = io.StringIO(self._more(1 << 20))
            if not (line := self._ahead.readline()):
                raise StopIteration
        self.taken += 1
        return line

    def _more(self, size: int) -> str:
        text = self._stream.read(size)
        rest = self._stream.readline(MAX_LINE)
        if len(rest) == MAX_LINE:
            line = self.taken + text.count("\n") + 1
            raise UserError(f"{self.file}, line {line}: longer than the limit of {MAX_LINE >> 20} MB. Is this a table?")
        text += rest
        if self._wide and _DAMAGE in text:
            line = self.taken + text.count("\n", 0, text.index(_DAMAGE)) + 1
            raise UserError(f"{self.file}, line {line}: this is not {self._wide} text. {_ADVICE}")
        if not (self._wide or text.isascii()):
            text = self._decode(text.encode("latin-1"))
        # DOS programs end a file with Ctrl-Z.
        return text if not text or text.endswith("\n") else text.rstrip("\x1a") + "\n"

    def _decode(self, data: bytes) -> str:
        if not self._found:
            self._found = find_encoding(_sample(data), self._given)
            if self._found not in ("utf-8", self._given):
                notice(f"{self.file} is not UTF-8: reading it as {self._found}. --encoding names another.")
        return decode(data, self._found, self.file, _ADVICE, self.taken + 1)


def _sample(data: bytes) -> bytes:
    """The fields that are not ASCII: chardet looks only so far, and a table's numbers mislead it.

    It ends where a run of UTF-8 does. One damaged byte would otherwise make a whole file pass for a code page.
    """
    fields = [field for field in re.split(rb"[,;\x00-\x1f]", data) if not field.isascii()]
    sound = list(takewhile(lambda field: field.decode(errors="ignore").encode() == field, fields))
    return b"".join(field + b" " for field in (sound if len(sound) > _BY_CHANCE else fields))
