"""The texts that an analysis runs on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...models.errors import HeadwiseError
from . import limits
from .decoding import check_characters
from .tables import Table, read_table

TEXT_NAMES = (
    "text",
    "texts",
    "sentence",
    "sentences",
    "stimulus",
    "stimuli",
    "prompt",
    "passage",
    "utterance",
)
_GIVEN = "the given texts"
# What a spreadsheet leaves of a text that began with =, + or -, or of a formula that failed.
SPREADSHEET_ERRORS = frozenset({"#NAME?", "#REF!", "#VALUE!", "#N/A", "#DIV/0!", "#ERROR!"})


@dataclass(frozen=True)
class Texts:
    source: str  # the file's name, or "the given texts"
    texts: tuple[str, ...]  # in file order, duplicates kept, outer whitespace stripped
    rows: tuple[int, ...]  # each text's row or line in the file, from 1
    columns: Mapping[str, tuple[str, ...]]  # the user's other columns, by header


def read_texts(source: str | os.PathLike[str] | Sequence[str], *, column: str | None = None) -> Texts:
    """Read texts from a file (a string is a path), or check a sequence of them.

    `column` names the text column of a table, where it is not the only one and has no usual name.
    """
    if not isinstance(source, str | os.PathLike):
        return _given(source, column)
    table = read_table(source, expect=TEXT_NAMES if column is None else (column, *TEXT_NAMES))
    name = _text_column(table, column)
    columns = dict(zip(table.header, zip(*table.cells, strict=True), strict=True))
    texts = columns.pop(name)
    for row, text in zip(table.rows, texts, strict=True):
        if not text or text in SPREADSHEET_ERRORS:
            cause = f"holds the spreadsheet error {text}" if text else "is empty"
            raise HeadwiseError(
                f"{table.source}, row {row}: column {name[:40]!r} {cause}; type the text or delete the row"
            )
    return Texts(table.source, texts, table.rows, columns)


def _text_column(table: Table, column: str | None) -> str:
    if column is None:
        matches = table.header if len(table.header) == 1 else table.find(*TEXT_NAMES)
        cause = "cannot tell which column holds the texts"
    else:
        matches = [column] if column in table.header else table.find(column)
        cause = f"{'several columns match' if matches else 'there is no column'} {column!r}"
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(repr(name[:40]) for name in table.header[:30]) + (", ..." if table.header[30:] else "")
    raise HeadwiseError(f"{table.source}: {cause}; choose with --column among {listed}, or add a header row")


def _given(source: object, column: str | None) -> Texts:
    if column is not None:
        raise HeadwiseError(f"{_GIVEN}: a list has no column {column!r}; leave `column` out")
    # Arrays and pandas series are welcome; iterating over these others would not give texts in order.
    unordered = isinstance(source, bytes | Mapping | set | frozenset) or hasattr(source, "columns")
    if unordered or not isinstance(source, Iterable):
        raise HeadwiseError(f"{_GIVEN}: got a {type(source).__name__}; pass a path or a list of strings")
    texts = []
    for row, text in enumerate(source, 1):
        where = f"{_GIVEN}, row {row}"
        limits.ROWS.check(row, _GIVEN)
        if not isinstance(text, str):
            raise HeadwiseError(f"{where}: expected a string, got {type(text).__name__}; pass only strings")
        if not (text := str(text).strip()):
            raise HeadwiseError(f"{where}: the text is blank; remove it")
        limits.CELL_LENGTH.check(len(text), where)
        check_characters(text, where)
        texts.append(text)
    if not texts:
        raise HeadwiseError(f"{_GIVEN}: the list is empty; pass at least one text")
    return Texts(_GIVEN, tuple(texts), tuple(range(1, len(texts) + 1)), {})
