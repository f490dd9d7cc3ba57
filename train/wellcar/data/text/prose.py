"""Tell running text from names, codes and categories."""

import re
from collections.abc import Sequence

# Chinese, Japanese and Thai have no spaces between words. About two characters make one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|(?<!\S)\W?[^\W\d_]")


def count_words(text: str) -> int:
    """Words that start with a letter and follow white space, so that `a,b,c` is one."""
    return len(_WORD.findall(text))


def is_prose(cells: Sequence[str | None]) -> bool:
    """Whether the cells have several words each, and are too varied to be categories."""
    texts = [cell[:500] for cell in cells if cell]
    return sum(map(count_words, texts)) >= 4 * len(texts) > 0 and 2 * len(set(texts)) > len(texts)
