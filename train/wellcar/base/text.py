"""Turn bytes into text."""

import re

from wellcar.base.errors import UserError

_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Not cp1250: chardet would take one Western table in twenty for it.
_CODE_PAGES = ("cp1252", "latin-1", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gbk", "cp949", "cp950")


def find_encoding(data: bytes, given: str | None = None) -> str:
    """The encoding of whole lines. Unicode is read as such, and `given` replaces any other guess."""
    try:
        data.decode()
        known, start = "utf-8", 0
    except UnicodeDecodeError as error:
        # After a line of UTF-8 that is more than ASCII, a byte that does not fit is damage.
        start = data.rfind(b"\n", 0, error.start) + 1
        known = given or ("" if data[:start].isascii() else "utf-8")
    if b"\0" in data[:1024] or data.startswith((b"\xff\xfe", b"\xfe\xff")):
        sample = data[:1024]
    elif known:
        return known  # Without chardet, which takes a tenth of a second to load.
    else:
        # chardet scores only its first 16 KB, and a table's numbers and ids mislead it.
        fields = re.split(rb"[,;\x00-\x1f]", data[start : start + (1 << 20)])
        sample = b" ".join(field for field in fields if not field.isascii())
    import chardet

    result = chardet.detect(sample, include_encodings=_WIDE + _CODE_PAGES, prefer_superset=True, compat_names=False)
    # Binary data gets no guess. Latin-1 keeps every byte, so that the caller can say what it expected.
    guess = result["encoding"] or "latin-1"
    return guess if guess in _WIDE else known or guess


def decode(data: bytes, encoding: str, file: str, advice: str, first_line: int = 1) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = first_line + data[: error.start].decode(encoding, "replace").count("\n")
        raise UserError(f"{file}, line {line}: this is not {encoding} text. {advice}") from None
    return text.removeprefix("\ufeff") if first_line == 1 else text


def skim(data: bytes, given: str | None = None) -> str:
    """For a look at what a file holds, where a damaged character does not matter."""
    return data.decode(find_encoding(data, given), "replace").removeprefix("\ufeff")
