"""Read a text file in whole lines, whatever its encoding and line ends."""

import codecs
import io
import re
from typing import IO

from wellcar.base.errors import UserError
from wellcar.data.notices import notice

MAX_LINE = 16 << 20
_WIDE = (
    *((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32")),
    *((codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")),
)
_WINDOWS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "cp950", "cp1252"]


class Lines:
    """Each line ends in `\\n`. `encoding` applies only to bytes that turn out not to be Unicode."""

    def __init__(self, stream: IO[bytes], file: str, encoding: str | None = None) -> None:
        start = stream.read(4096)
        stream.seek(len(codecs.BOM_UTF8) if start.startswith(codecs.BOM_UTF8) else 0)
        self.file = file
        self.taken = self.last_count = 0
        self._wide = _wide_encoding(start) or (encoding if encoding and "\n".encode(encoding) != b"\n" else None)
        self._given = encoding
        self._found: str | None = None
        # Latin-1 keeps every byte, so the real encoding can be chosen at the first one that is not ASCII,
        # however far into the file that is.
        self._stream = io.TextIOWrapper(stream, self._wide or "latin-1")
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
        try:
            text = self._stream.read(size)
            rest = self._stream.readline(MAX_LINE)
        except UnicodeError:
            raise UserError(f"{self.file} starts as {self._wide} text, but is damaged. Save it again.") from None
        if len(rest) == MAX_LINE:
            line = self.taken + text.count("\n") + 1
            raise UserError(f"{self.file}, line {line}: longer than the limit of {MAX_LINE >> 20} MB. Is this a table?")
        text += rest
        if not (self._wide or text.isascii()):
            text = self._decode(text.encode("latin-1"))
        # DOS programs end a file with Ctrl-Z.
        return text if not text or text.endswith("\n") else text.rstrip("\x1a") + "\n"

    def _decode(self, data: bytes) -> str:
        self._found = self._found or self._choose(data)
        try:
            return data.decode(self._found)
        except UnicodeDecodeError as error:
            line = self.taken + data.count(b"\n", 0, error.start) + 1
            raise UserError(
                f"{self.file}, line {line}: this is not {self._found} text, as the rest seems to be. "
                "Save the file as UTF-8, or name its encoding with --encoding."
            ) from None

    def _choose(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        broken = text.count("\ufffd") - data.count("\ufffd".encode())
        if not broken or self._given:
            return self._given if broken and self._given else "utf-8"
        if len(text) - len(text.encode("ascii", "ignore")) > 4 * broken:
            return "utf-8"
        encoding = _legacy_encoding(data)
        notice(f"{self.file} is not UTF-8: reading it as {encoding}. --encoding names another.")
        return encoding


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _WIDE:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 8 and min(even, odd) <= max(even, odd) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _legacy_encoding(data: bytes) -> str:
    runs = re.findall(rb"[\x80-\xff]+", data[: 1 << 20]) or re.findall(rb"[\x80-\xff]+", data)
    western = "latin-1" if re.search(rb"[\x81\x8d\x8f\x90\x9d]", data) else "cp1252"
    # Western words have an accent here and there, which is too little for a detector to go on.
    if sum(len(run) for run in runs if len(run) > 2) * 2 < sum(map(len, runs)):
        return western
    from charset_normalizer import from_bytes

    words = b" ".join([field for field in re.split(rb"[,;\t\n]", data) if not field.isascii()][:2000])
    best = from_bytes(words, cp_isolation=_WINDOWS).best()
    return best.encoding if best else western
