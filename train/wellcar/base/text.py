"""Turn bytes into text."""

import re

from wellcar.base.errors import UserError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WESTERN = ("cp1252", "latin-1")
# Not cp1250, which would take the place of the Western ones too often.
_OTHERS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gbk", "cp949", "cp950")
_MOST_BYTES = 1 << 20


def find_encoding(data: bytes, given: str | None = None) -> str:
    """`given` replaces a guess that is not Unicode. Binary data keeps every byte, for its reader to refuse."""
    import chardet  # It takes a tenth of a second, which `wellcar --help` need not wait for.

    # Offered other alphabets, chardet takes Västerås for Cyrillic. Their words are runs of bytes above 127.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data[:_MOST_BYTES])]
    pages = _WESTERN + _OTHERS if 2 * sum(run for run in runs if run > 2) >= sum(runs) else _WESTERN
    offered = _UNICODE + pages if runs else _UNICODE
    result = chardet.detect(
        data,
        max_bytes=_MOST_BYTES,
        include_encodings=offered,
        no_match_encoding="utf-8",
        prefer_superset=True,
        compat_names=False,
    )
    guess = (result["encoding"] or "latin-1").removesuffix("-sig")
    return guess if guess in _UNICODE else given or guess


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
