"""Chooses a long table's column of critical positions, and checks it against any other such column."""

from typing import NamedTuple

from ....models.errors import HeadwiseError
from ..cells import find_column, quoted, span
from ..tables import Table

SAP_POSITION = "disambPosition_0idx"
_SAP_FROM_1 = "disambPosition"
_STATED_BASES = {"position_from_1": 1, "position_from_0": 0, SAP_POSITION: 0, _SAP_FROM_1: 1}
_UNSTATED = ("critical_position", "position")


class Positions(NamedTuple):
    column: str
    base: int | None  # the number of a sentence's first word, if the column's name says so


def choose_positions(table: Table, notes: list[str]) -> Positions | None:
    stated = [
        Positions(column, base)
        for name, base in _STATED_BASES.items()
        if (column := find_column(table, [name]))
    ]
    if not stated:
        column = find_column(table, _UNSTATED)
        return Positions(column, None) if column else None
    from_0, from_1 = find_column(table, [SAP_POSITION]), find_column(table, [_SAP_FROM_1])
    if from_0 and from_1 and _words(table, from_0, 0) == _words(table, from_1, 0):
        # As in the SAP Benchmark's agreement items, where both count from 1.
        stated = [each._replace(base=1) if each.column == from_0 else each for each in stated]
        notes.append(
            f"Columns {quoted(from_0)} and {quoted(from_1)} are equal, so they cannot count from 0 and from "
            "1. Both are taken to count words from 1."
        )
    first, *others = stated
    for other in others:
        both = (_words(table, column, base or 0) for column, base in (first, other))
        for row, one, another in zip(table.rows, *both, strict=True):
            if another is not None and one != another:
                raise HeadwiseError(
                    f"{table.source}, row {row}: columns {quoted(first.column)} (from {first.base}) and "
                    f"{quoted(other.column)} (from {other.base}) name different words; correct one, or "
                    "delete it"
                )
    return first


def _words(table: Table, column: str, base: int) -> list[range | None]:
    spans = map(span, table.column(column))
    return [None if each is None else range(each.start - base, each.stop - base) for each in spans]
