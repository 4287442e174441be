"""Writing systems that put no spaces between words: Chinese, Japanese, Thai, Lao, Khmer, Burmese, Tibetan."""

import re
from collections.abc import Sequence

_UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u3001-\u312f\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U000323af]"
)


def has_unspaced(text: str) -> bool:
    return _UNSPACED.search(text) is not None


def is_unspaced(text: str) -> bool:
    """Whether most of a text's letters are of such a script."""
    return has_unspaced(text) and 2 * len(_UNSPACED.findall(text)) > sum(map(str.isalpha, text))


def are_unspaced(parts: Sequence[str]) -> bool:
    """Whether most of a text's words or regions are of such a script."""
    return 2 * sum(map(has_unspaced, parts)) > sum(map(bool, parts))


def keeps_space(before: str, after: str) -> bool:
    """Whether two parts of such a text have a space between them all the same, as New and York do."""
    return (meeting := before[-1] + after[0]).isalnum() and not has_unspaced(meeting)
