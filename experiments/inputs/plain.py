"""Plain text, a text a line, and how to tell it from a table that is not named as one."""

import codecs
import re
from collections.abc import Collection

from .delimited import QUOTED, WHOLE_LINE, sample
from .files import File
from .headers import Row, find_header


def table_delimiter(text: str, expect: Collection[str]) -> str | None:
    """The delimiter, if a .txt file or a pipe is evidently a table. Commas in prose are no evidence."""
    for delimiter in "\t;,":
        rows = sample(text, delimiter)
        index = find_header(rows, expect)
        if index is None or len(rows[index].cells) == 1:
            continue
        header, below = rows[index], rows[index + 1 :]
        line = text.split("\n", header.number)[header.number - 1]
        names_only = all(re.fullmatch(r"[\w-]*", cell) for cell in header.cells)
        even = len(below) > 1 and all(len(row.cells) == len(header.cells) for row in below)
        if delimiter == "\t" or f"{delimiter} " not in line or (names_only and even):
            return delimiter
    rows = sample(text, "\t")
    if len(rows) > 1 and all(row.filled > 1 for row in rows):
        return "\t"
    return WHOLE_LINE if find_header(sample(text, WHOLE_LINE), expect) == 0 else None


def plain_rows(file: File, text: str) -> list[Row]:
    lines = [line.strip() for line in text.split("\n")]
    if file.data.startswith(codecs.BOM_UTF16_LE) and _quoted_by_excel(lines):
        lines = [line[1:-1].replace('""', '"').strip() if line[:1] == '"' else line for line in lines]
    return [Row(number, (line,)) for number, line in enumerate(lines, 1) if line]


def _quoted_by_excel(lines: list[str]) -> bool:
    """Excel's "Unicode text" quotes just those cells that hold a comma or a quote, as no writer does."""
    quoted, needs_quotes = re.compile(QUOTED), re.compile('[,"]')
    return all(
        needs_quotes.search(line[1:-1]) if quoted.fullmatch(line) else not needs_quotes.search(line)
        for line in lines
    )
