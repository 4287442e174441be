"""Notes that show what was read from a file, and what in it may not be what the user means to score."""

import re
from collections.abc import Sequence

from ...models.errors import HeadwiseError
from .listed_prompts import ListedPrompt
from .scripts import is_unspaced

_STRAY = {
    "a backslash": re.compile(r"\\"),
    "a double or no-break space, a tab or a line break": re.compile(r"[^\S ]|  "),
    "an invisible character (a zero-width space or a soft hyphen)": re.compile("[\u00ad\u200b\u2060]"),
}
_MARKUP = re.compile(r"\A[#?]\s|[{}\[\]<>|*_^~=]|&#?\w+;|[a-zA-Z][;,]\w|[^\W\d]/[^\W\d][^/]*/[^\W\d]|\s/\s")
# Ibex's items and Linger's questions occur in no prose. Linger's headings, Maze's lines and regions may.
_ITEM_FILE = re.compile(r"""\Avar items =|newTrial\(|["'],\s*\{\s*["']?[sq]["']?:|\A\? .* [YN]\Z""")
_ITEM_LINE = re.compile(r"# \S+ \d+ \S+|[\w-]+;\d+;\w.*|(?:[^\d/|.:]{1,40}[/|]){2,}[^\d/|.:]{1,40}[.?!]")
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
    texts, notes = ["" if isinstance(text, ListedPrompt) else text for text in texts], []
    for finding, pattern in findings.items():
        matches = [
            (row, match) for row, text in zip(rows, texts, strict=True) if (match := pattern.search(text))
        ]
        if matches:
            first = matches[0][1]
            example = excerpt(first.string, first.start())
            notes.append(f"In {in_rows([row for row, _ in matches])}, {finding}: {example}")
    return notes


def refuse_markup(texts: Sequence[str], rows: Sequence[int], source: str) -> None:
    """Refuses the item files of experiment software, whose labels and marks readers never saw."""
    marked = [at for at, text in enumerate(texts) if _ITEM_LINE.fullmatch(text)]
    certain = [at for at, text in enumerate(texts) if _ITEM_FILE.search(text)]
    if certain or 2 * len(marked) >= len(texts):
        at = min(certain + marked)
        raise HeadwiseError(
            f"{source}, row {rows[at]}: {excerpt(texts[at])} is markup, as of Ibex, Linger or Maze; give "
            "only the sentences that readers saw, or to score the markup, save the texts as JSON Lines"
        )


def are_single_words(texts: Sequence[str]) -> bool:
    """Whether the rows look like the words of longer texts."""
    single = sum(" " not in text and (len(text) < 5 or not is_unspaced(text)) for text in texts)
    closed = sum(text.endswith(tuple("。！？")) for text in texts)
    return len(texts) > 1 and single >= 0.9 * len(texts) and 2 * closed <= len(texts)
