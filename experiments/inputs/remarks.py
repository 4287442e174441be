"""Notes that show what was read from a file, and what in it may not be what the user means to score."""

import re
from collections.abc import Sequence

from .scripts import is_unspaced

_STRAY = {
    "a backslash": re.compile(r"\\"),
    "a double or no-break space, a tab or a line break": re.compile(r"[^\S ]|  "),
    "an invisible character (a zero-width space or a soft hyphen)": re.compile("[\u00ad\u200b\u2060]"),
}
# The marks of experiment software (Linger, Ibex, Maze), of regions, and of HTML and Markdown.
_MARKUP = re.compile(
    r"""\A[#?]\s | [{}\[\]<>|*_^~=] | &\#?\w+; | [a-zA-Z][;,][a-zA-Z0-9] | [0-9][;,][a-zA-Z]
    | [^\W\d][,.]?\s?/\s?[^\W\d][^/]*/\s?[^\W\d] | \s/\s""",
    re.VERBOSE,
)
_SHOWN = 80


def excerpt(text: str, around: int = 0) -> str:
    """A text in quotes and on one line, shortened around a character."""
    start = 0 if len(text) <= _SHOWN else max(min(around - _SHOWN // 3, len(text) - _SHOWN), 0)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[start : start + _SHOWN])
    return f"“{'…' if start else ''}{shown}{'…' if len(text) > start + _SHOWN else ''}”"


def what_was_read(count: int, noun: str, source: str, place: str, first: str) -> str:
    """`place` says where in the file, such as "column 'text'". `first` is already in quotes."""
    where = f"{source} ({place})" if place else source
    return f"Read {count:,} {noun}{'' if count == 1 else 's'} from {where}. The first is {first}."


def in_rows(rows: Sequence[int]) -> str:
    """Such as "row 2 and 5 more"."""
    distinct = sorted(set(rows))
    return f"row {distinct[0]}" + (f" and {len(distinct) - 1:,} more" if distinct[1:] else "")


def spelling_notes(texts: Sequence[str], rows: Sequence[int]) -> list[str]:
    """Quotes what is scored as typed, although it may be a slip or another program's markup."""
    findings = {f"{name} is kept as typed, which changes the tokens": each for name, each in _STRAY.items()}
    findings["what looks like markup is scored as part of the text"] = _MARKUP
    notes = []
    for finding, pattern in findings.items():
        matches = [
            (row, match) for row, text in zip(rows, texts, strict=True) if (match := pattern.search(text))
        ]
        if matches:
            first = matches[0][1]
            example = excerpt(first.string, first.start())
            notes.append(f"In {in_rows([row for row, _ in matches])}, {finding}: {example}")
    return notes


def are_single_words(texts: Sequence[str]) -> bool:
    """Whether the rows look like the words of longer texts."""
    single = sum(" " not in text and (len(text) < 5 or not is_unspaced(text)) for text in texts)
    closed = sum(text.endswith(tuple("。！？")) for text in texts)
    return len(texts) > 1 and single >= 0.9 * len(texts) and 2 * closed <= len(texts)
