"""A file of any format as a header and rows of text."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...models.errors import HeadwiseError
from . import limits
from .decoding import decode
from .delimited import check_widths, find_delimiter, split_rows, take_sep_line
from .files import DELIMITED_SUFFIXES, File, read_file
from .headers import Row, find_header, guess_header, header_key
from .json_files import is_json, json_rows
from .plain import plain_rows, table_delimiter
from .workbooks import is_archive, workbook_rows


@dataclass(frozen=True)
class Table:
    source: str  # the file's name
    header: tuple[str, ...]  # as typed; "column 3" for an unnamed column, "text" for a bare list of texts
    cells: tuple[tuple[str, ...], ...]  # [row][column], stripped, with no empty row
    rows: tuple[int, ...]  # each row's number in the file, from 1

    def find(self, *names: str) -> list[str]:
        """The headers that are one of these names, apart from case and spacing."""
        keys = {header_key(name) for name in names}
        return [name for name in self.header if header_key(name) in keys]

    def column(self, name: str) -> tuple[str, ...]:
        """The cells under one of the headers."""
        index = self.header.index(name)
        return tuple(row[index] for row in self.cells)


def read_table(source: str | os.PathLike[str] | File, *, expect: Collection[str]) -> Table:
    """Read plain text, CSV, TSV, xlsx or JSON Lines.

    The header is the first row to hold any name in `expect`, and a title above it is skipped. Where none
    does, the likeliest row is taken, so that the caller can list the columns that the file does have.
    """
    file = source if isinstance(source, File) else read_file(source)
    if is_archive(file):
        return _under_header(file.name, workbook_rows(file, expect), expect, delimited=False)
    text = decode(file)
    if is_json(file, text):
        return _table(file.name, *json_rows(text, file.name))
    text, delimiter = take_sep_line(text)
    if delimiter is None:
        named_as_table = file.suffix in DELIMITED_SUFFIXES
        delimiter = find_delimiter(text, expect) if named_as_table else table_delimiter(text, expect)
    if delimiter is None:
        return _table(file.name, None, plain_rows(file, text))
    return _under_header(file.name, split_rows(text, delimiter, file.name), expect, delimited=True)


def _under_header(source: str, rows: list[Row], expect: Collection[str], *, delimited: bool) -> Table:
    if not rows:
        return _table(source, None, rows)
    limits.COLUMNS.check(max(len(row.cells) for row in rows), source)
    index = find_header(rows, expect)
    if index is None:
        index = guess_header(rows, source)
    if index is None:
        if split := next((row for row in rows if row.filled > 1), None):
            raise HeadwiseError(
                f"{source}, row {split.number}: several cells but no header; add a header row"
            )
        return _table(source, None, [Row(row.number, ("".join(row.cells),)) for row in rows])
    header, body = rows[index], rows[index + 1 :]
    if header.filled > 1:  # joined files repeat their header
        body = [row for row in body if row.cells != header.cells]
    if delimited:
        check_widths(header, body, source)
    return _table(source, header.cells, body)


def _table(source: str, header: Sequence[str] | None, body: Sequence[Row]) -> Table:
    if not body:
        raise HeadwiseError(f"{source}: there are no rows of data; add one text a row")
    header = ("text",) if header is None else header
    width = max(len(header), max(len(row.cells) for row in body))
    limits.CELLS.check(width * len(body), source)
    for number, cells in body:
        if max(map(len, cells)) > limits.CELL_LENGTH.most:
            raise limits.CELL_LENGTH.refusal(f"{source}, row {number}")
    padding = ("",) * width
    columns = zip(
        *((*cells, *padding[len(cells) :]) for cells in (header, *(r.cells for r in body))), strict=True
    )
    kept = [(column[0] or f"column {at}", column[1:]) for at, column in enumerate(columns, 1) if any(column)]
    names = tuple(name for name, _ in kept)
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise HeadwiseError(f"{source}: {count} columns are named {name[:40]!r}; give each its own name")
    cells = tuple(zip(*(column for _, column in kept), strict=True))
    return Table(source, names, cells, tuple(row.number for row in body))
