"""A table's columns by their usual names, and its cells as labels and numbers."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache

from ...models.errors import HeadwiseError
from .headers import NotText, header_key
from .tables import Table

ITEM_NAMES = ("item", "item_id", "item_number", "item_no", "pair", "pair_id", "id")
POSITION_NAMES = ("zone", "position", "word_position", "word_number", "word_num", "word_index", "ianum")
TYPE_NAMES = ("type", "construction")
# What a spreadsheet leaves of a text that began with =, + or -, or of a formula that failed.
SPREADSHEET_ERRORS = frozenset({"#NAME?", "#REF!", "#VALUE!", "#N/A", "#DIV/0!", "#ERROR!"})
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null"})  # in lower case: how a number is left out


def quoted(*texts: str) -> str:
    """A user's words, short and on one line, for a message."""
    shown = [repr(text if len(text) <= 40 else text[:37] + "...") for text in texts[:12]]
    return ", ".join([*shown, "..."] if len(texts) > 12 else shown)


def find_column(table: Table, names: Sequence[str]) -> str | None:
    """The header with the earliest of these names."""
    for name in names:
        matches = table.find(name)
        if len(matches) > 1:
            raise HeadwiseError(f"{table.source}: the columns {quoted(*matches)} share a name; rename one")
        if matches:
            return matches[0]
    return None


def named_column(table: Table, name: str, option: str) -> str:
    """The header that the user means by `name`, which was given with `option`."""
    matches = table.find(name)
    if name in matches or len(matches) == 1:
        return name if name in matches else matches[0]
    raise no_such_column(
        table, f"{'several columns match' if matches else 'there is no column'} {name!r}", option
    )


def no_such_column(table: Table, cause: str, option: str) -> HeadwiseError:
    listed = ", ".join(repr(name[:40]) for name in table.header[:30]) + (", ..." if table.header[30:] else "")
    return HeadwiseError(f"{table.source}: {cause}; choose with {option} among {listed}, or add a header row")


def need_column(table: Table, names: Sequence[str], purpose: str) -> str:
    if name := find_column(table, names):
        return name
    raise HeadwiseError(
        f"{table.source}: no column {names[0]!r} among {quoted(*table.header)}; add one that {purpose}"
    )


def filled(table: Table, name: str, *, may_be_empty: bool = False) -> tuple[str, ...]:
    """A column's cells, each of which must hold text."""
    for row, cell in zip(table.rows, cells := table.column(name), strict=True):
        if isinstance(cell, NotText):
            cause = f"holds a list, a record or bytes, {quoted(cell)}; join or decode it into a string"
        elif cell in SPREADSHEET_ERRORS or not (cell or may_be_empty):
            cause = f"holds the spreadsheet error {cell}" if cell else "is empty"
            cause += "; fill it in or delete the row"
        else:
            continue
        raise HeadwiseError(f"{table.source}, row {row}: column {quoted(name)} {cause}")
    return cells


def labels(cells: Iterable[str]) -> list[str]:
    """Each cell as first spelt. Case, spacing and a final period do not count; 7, 07 and 7.0 are one."""
    first: dict[str | Decimal, str] = {}

    @cache
    def label(cell: str) -> str:
        plain = re.sub(r"\A(\d+)[.,]00?\Z", r"\1", " ".join(unicodedata.normalize("NFKC", cell).split()))
        key = plain.casefold().rstrip(".") or plain
        return first.setdefault(Decimal(key) if re.fullmatch(r"\d+|\d[.]?\d*e\+\d\d", key) else key, plain)

    return list(map(label, cells))


def match_name(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that an option means."""
    close = [each for each in names if header_key(each) == header_key(name)]
    return name.strip() if name.strip() in close else close[0] if len(close) == 1 else None


def whole_number(cell: str) -> int | None:
    match = re.fullmatch(r"(\d{1,9})(?:[.,]0{1,2})?", cell)
    return int(match[1]) if match else None


def span(cell: str) -> range | None:
    """The numbers of `5` or `5-6`."""
    ends = [whole_number(end.strip()) for end in re.split("[-–]", cell, maxsplit=1)]
    first, last = ends[0], ends[-1]
    return None if first is None or last is None or last < first else range(first, last + 1)


def decimals(cells: Sequence[str], rows: Sequence[int], source: str) -> list[float]:
    """A column of numbers, whose decimal mark is the one that fits them all."""
    points = [_decimal(cell, ".", ",") for cell in cells]
    commas = [_decimal(cell, ",", ".") for cell in cells]
    best = min(points, commas, key=lambda numbers: numbers.count(None))
    for cell, row, number, point, comma in zip(cells, rows, best, points, commas, strict=True):
        if point is None and comma is None:
            cause = "is not a number; write one such as -12.5"
        elif number is None:
            cause = "has another decimal mark than the other rows; use one mark throughout"
        elif "," in cell and best is points and None not in commas:
            cause = f"could be {comma:g} or {point:g}; use decimal points and no thousands separators"
        else:
            continue
        raise HeadwiseError(f"{source}, row {row}: {quoted(cell)} {cause}")
    return [number for number in best if number is not None]


def _decimal(cell: str, mark: str, thousands: str) -> float | None:
    cell, gap = re.sub("[−–]", "-", cell), rf"[{thousands}\s'’]"
    whole = rf"(?:[1-9]\d{{0,2}}(?:{gap}\d{{3}})+|\d+)"
    if not re.fullmatch(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", cell):
        return None
    number = float(re.sub(gap, "", cell).replace(mark, "."))
    return number if math.isfinite(number) else None
