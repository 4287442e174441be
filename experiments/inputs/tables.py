"""A file of any format as a header and rows of text."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...models.errors import HeadwiseError
from . import limits
from .decoding import decode
from .delimited import check_widths, find_delimiter, split_rows, take_sep_line
from .files import DELIMITED_SUFFIXES, File, read_file
from .headers import Row, check_title, find_header, guess_header, header_key
from .json_files import is_json, json_rows
from .parquet import is_parquet, parquet_rows
from .plain import plain_rows, table_delimiter
from .remarks import excerpt, in_rows
from .workbooks import is_archive, workbook_rows


@dataclass(frozen=True)
class Table:
    source: str  # the file's name
    header: tuple[str, ...]  # as typed; "column 3" for an unnamed column, "text" for a bare list of texts
    cells: tuple[tuple[str, ...], ...]  # [row][column], stripped, with no empty row
    rows: tuple[int, ...]  # each row's number in the file, from 1
    has_header: bool = field(default=True, compare=False)
    # How many columns had each name that several had. In `header`, the later ones end in .1, .2 and so on.
    repeated: Mapping[str, int] = field(default_factory=dict, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)  # how the file was read, and what was skipped
    typed: tuple[tuple[str, ...], ...] = field(default=(), compare=False)  # see `as_typed`

    def as_typed(self) -> "Table":
        """With each cell's outer white space, unless the header has some too: then it is padding."""
        return replace(self, cells=self.typed or self.cells)

    def find(self, *names: str) -> list[str]:
        """The headers that are one of these names, apart from case and spacing."""
        keys = {header_key(name) for name in names}
        matches = [name for name in self.header if header_key(name) in keys]
        for name in self.repeated.keys() & matches:
            raise HeadwiseError(
                f"{self.source}: {self.repeated[name]} columns are named {name[:40]!r}; give each its own "
                "name"
            )
        return matches

    def column(self, name: str) -> tuple[str, ...]:
        """The cells under one of the headers."""
        index = self.header.index(name)
        return tuple(row[index] for row in self.cells)

    def columns(self, *, without: Collection[str | None] = ()) -> dict[str, tuple[str, ...]]:
        by_name = zip(self.header, zip(*self.cells, strict=True), strict=True)
        return {name: cells for name, cells in by_name if name not in without}


def is_text(file: File) -> bool:
    return not (is_archive(file) or is_parquet(file))


def check_sheet(file: File) -> None:
    if file.sheet is not None and not is_archive(file):
        raise HeadwiseError(f"{file.name}: only an xlsx workbook has sheets; leave --sheet out")


def read_table(
    source: str | os.PathLike[str] | File, *, expect: Collection[str], named: str | None = None
) -> Table:
    """Read plain text, CSV, TSV, xlsx, JSON Lines or Parquet.

    The header is the first row to hold `named`, a column that the user has named, or any name in `expect`.
    A title above it is skipped, with a note. Where no row holds one, the likeliest is taken, so that the
    caller can list the columns that the file does have.
    """
    file, notes = source if isinstance(source, File) else read_file(source), []
    check_sheet(file)
    header, body = _header_and_body(file, expect if named is None else (named, *expect), named, notes)
    table = _table(file, header, body)
    if table.repeated:
        name = min(table.repeated)[:40]
        notes.append(f"Columns that share a name are numbered, as in {name!r} and {name + '.1'!r}.")
    return replace(table, notes=tuple(notes))


Rows = tuple[Sequence[str] | None, list[Row]]  # the header as typed, if there is one, and the rows of data


def _header_and_body(file: File, expect: Collection[str], named: str | None, notes: list[str]) -> Rows:
    if is_archive(file):
        return _under_header(file, workbook_rows(file, expect, notes), expect, named, notes)
    if is_parquet(file):
        return parquet_rows(file)
    text = decode(file, notes)
    if not text or text.isspace():
        raise HeadwiseError(f"{file.name}: the file is empty; add one text a line")
    if is_json(file, text):
        return json_rows(text, file.name, expect)
    text, delimiter = take_sep_line(text)
    if delimiter is None:
        named_as_table = file.suffix in DELIMITED_SUFFIXES
        delimiter = find_delimiter(text, expect) if named_as_table else table_delimiter(text, expect)
    if delimiter is None:
        return None, plain_rows(file, text)
    return _under_header(file, split_rows(text, delimiter, file.name, file.scale), expect, named, notes)


def _under_header(
    file: File, rows: list[Row], expect: Collection[str], named: str | None, notes: list[str]
) -> Rows:
    if not rows:
        return None, rows
    limits.COLUMNS.check(max(len(row.cells) for row in rows), file.name)
    index = find_header(rows, expect)
    if index is None:
        index = guess_header(rows, file.name)
    if index is None:
        if split := next((row for row in rows if row.filled > 1), None):
            raise HeadwiseError(
                f"{file.name}, row {split.number}: several cells but no header; add a header row"
            )
        return None, [Row(row.number, ("".join(row.cells),)) for row in rows]
    header, title, body = rows[index], rows[:index], rows[index + 1 :]
    if named is None or header_key(named) not in map(header_key, header.cells):
        check_title(rows, index, file.name)
    if title:
        notes.append(
            f"Skipped as a title above the header in row {header.number}: "
            f"{in_rows([row.number for row in title])}, {excerpt(', '.join(filter(None, title[0].cells)))}."
        )
    if header.filled > 1 and (again := [row.number for row in body if row.cells == header.cells]):
        body = [row for row in body if row.cells != header.cells]  # as joining files leaves them
        notes.append(f"Skipped as a repeat of the header: {in_rows(again)}.")
    if not is_archive(file):
        check_widths(header, body, file.name)
    return header.typed or header.cells, body


def _table(file: File, header: Sequence[str] | None, body: Sequence[Row]) -> Table:
    if not body:
        raise HeadwiseError(f"{file.name}: there are no rows of data; add one text a row")
    top = Row.of(0, list(header or ["text"]))
    width = max(len(row.cells) for row in (top, *body))
    limits.CELLS.times(file.scale).check(width * len(body), file.name)
    for row in body:
        if max(map(len, row.cells)) > limits.CELL_LENGTH.most:
            raise limits.CELL_LENGTH.refusal(f"{file.name}, row {row.number}")
    kept = sorted({at for row in (top, *body) for at, cell in enumerate(row.cells) if cell})

    def pick(cells: Sequence[str]) -> tuple[str, ...]:
        return tuple(cells[at] if at < len(cells) else "" for at in kept)

    names = [name or f"column {at + 1}" for at, name in zip(kept, pick(top.cells), strict=True)]
    repeated = {name: count for name, count in Counter(names).items() if count > 1}
    cells, numbers = tuple(pick(row.cells) for row in body), tuple(row.number for row in body)
    table = Table(file.name, _numbered(names), cells, numbers, header is not None, repeated)
    if top.typed or not any(row.typed for row in body):
        return table
    return replace(table, typed=tuple(pick(row.typed or row.cells) for row in body))


def _numbered(names: Sequence[str]) -> tuple[str, ...]:
    """Tells columns of one name apart as R and pandas do."""
    typed, seen, numbered = set(names), Counter(), []
    for name in names:
        while seen[name] and f"{name}.{seen[name]}" in typed:
            seen[name] += 1
        numbered.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return tuple(numbered)
