"""CSV and TSV: which character parts the cells, and the cells themselves."""

import _csv
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from ...models.errors import HeadwiseError
from . import limits
from .headers import SEARCHED_ROWS, Row, find_header, is_sentence

# Decoded text holds no control characters, so this delimiter leaves each line whole.
WHOLE_LINE = "\x1f"
QUOTED = r'"(?:[^"]++|"")*+"'
_DELIMITERS = "\t;,|"
_SEP_LINE = re.compile(r'\A\s*+"?sep=([^\w"\n])"?[,;\t ]*+$', re.IGNORECASE | re.MULTILINE)


def take_sep_line(text: str) -> tuple[str, str | None]:
    """The text with Excel's `sep=;` line emptied, and the delimiter that it names."""
    if line := _SEP_LINE.match(text):
        return "\n" * line[0].count("\n") + text[line.end() :], line[1]
    return text, None


def sample(text: str, delimiter: str) -> list[Row]:
    """The first rows, read leniently, as the delimiter may be the wrong one."""
    reader = _reader(text[: limits.CELL_LENGTH.most], delimiter, skipinitialspace=delimiter != " ")
    rows = (Row.of(reader.line_num, cells) for cells in reader)
    return list(islice((row for row in rows if row.filled), SEARCHED_ROWS))


def find_delimiter(text: str, expect: Collection[str]) -> str:
    """The delimiter that shows an expected name, or failing that, gives most rows the same width."""
    samples = {delimiter: sample(text, delimiter) for delimiter in _DELIMITERS}
    headers = {
        delimiter: rows[index]
        for delimiter, rows in samples.items()
        if (index := find_header(rows, expect)) is not None and len(rows[index].cells) > 1
    }
    if headers:
        return max(headers, key=lambda delimiter: headers[delimiter].filled)
    if empty := [delimiter for delimiter, rows in samples.items() if not rows]:
        return empty[0]  # the export of an empty sheet
    lines = sample(text, WHOLE_LINE)
    titled = find_header(lines, expect) is not None
    if titled or all(is_sentence(line.cells[0]) for line in lines):
        # Spreadsheets leave commas bare in one column where their delimiter is the semicolon, and
        # the reverse. In prose a space follows them; a mark without one, in every row, parts cells.
        bare = (mark for mark in _DELIMITERS if _parts_every_row(lines[titled:], samples[mark], mark))
        return next(bare, WHOLE_LINE)
    agreement = {delimiter: _agreement(rows) for delimiter, rows in samples.items()}
    best = max(agreement, key=lambda delimiter: agreement[delimiter])
    return best if 2 * agreement[best] >= len(lines) else WHOLE_LINE


def split_rows(text: str, delimiter: str, source: str, scale: int) -> list[Row]:
    """Every row that is not empty, numbered by the line on which it starts."""
    # Counted first, because the csv module builds a row whole, however long it is.
    limits.CELLS.times(scale).check(text.count(delimiter), source)
    mark = re.escape(delimiter)
    quoted_cell = re.compile(rf"(?<![^{mark}\n])[ \xa0]*+({QUOTED})[ \xa0]*+(?![^{mark}\n])")
    quoting = csv.QUOTE_MINIMAL
    if '"' in text:
        if delimiter == "\t" and _has_bare_quotes(text, quoted_cell):
            quoting = csv.QUOTE_NONE
        elif quoted_cell.search(text):
            text = quoted_cell.sub(r"\1", text)  # the csv module takes no space around the quotes
        elif delimiter in ("\t", WHOLE_LINE) and not any(line.count('"') % 2 for line in text.split("\n")):
            quoting = csv.QUOTE_NONE  # many programs write TSV with no quoting, so these marks are prose
    return list(_rows(_reader(text, delimiter, quoting=quoting, strict=True), source))


def check_widths(header: Row, body: Sequence[Row], source: str) -> None:
    """Refuse a row that an unquoted delimiter has made longer than the header."""
    longer = [row for row in body if len(row.cells) > len(header.cells)]
    if len(longer) == len(body):  # some programs end every row with a delimiter
        named = header.extent
        longer = [row for row in longer if row.extent > named]
    if longer:
        raise HeadwiseError(
            f"{source}, row {longer[0].number}: {len(longer[0].cells)} cells, but the header in row "
            f"{header.number} has {len(header.cells)}; put double quotes around a text that holds the "
            "delimiter, or name every column"
        )


def _has_bare_quotes(text: str, quoted_cell: re.Pattern[str]) -> bool:
    """Whether a TSV's quotes are prose, as they are in a corpus with a word in each row."""
    lines = [line for line in text.split("\n") if line]
    tabs = Counter(line.count("\t") for line in lines).most_common(1)[0][0]
    if unpaired := {line.count("\t") for line in lines if line.count('"') % 2}:
        return tabs > 0 and unpaired == {tabs}  # a quoted cell with a line break would leave short lines
    # A program that quotes only some cells has a reason: a quote or a tab in them, or else every comma.
    cells = [cell[1:-1] for cell in quoted_cell.findall(text)]
    needless = r"[^\s]+" if "," in quoted_cell.sub("", text) else r"[^\s,;]+"
    is_some = tabs > 0 and 2 * sum('"' in line for line in lines) < len(lines) - 1 and '"' not in lines[0]
    return (
        is_some
        and not re.search('["\t]', "".join(cells))
        and any(re.fullmatch(needless, cell) for cell in cells)
    )


def _reader(text: str, delimiter: str, **options: Any) -> _csv.Reader:
    # The module's bound is global, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_LENGTH.most))
    return csv.reader(io.StringIO(text), delimiter=delimiter, **options)


def _rows(reader: _csv.Reader, source: str) -> Iterator[Row]:
    number = 1
    try:
        for cells in reader:
            if (row := Row.of(number, cells)).filled:
                yield row
            number = reader.line_num + 1
    except csv.Error as error:
        where = f"{source}, row {number}"
        if "field limit" in str(error) and reader.line_num == number:
            raise limits.CELL_LENGTH.refusal(where) from None
        raise HeadwiseError(
            f"{where}: a quote opens a cell and does not close at its end; put quotes around the whole "
            'cell and double those inside it ("")'
        ) from None


def _parts_every_row(lines: Sequence[Row], rows: Sequence[Row], mark: str) -> bool:
    bare = re.compile(rf"{re.escape(mark)}(?![ \"'”’]|\d{{3}}\b)")
    split = sum(len(row.cells) > 1 for row in rows)
    return 0 < len(lines) <= split and all(bare.search(line.cells[0]) for line in lines)


def _agreement(rows: Sequence[Row]) -> int:
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)
