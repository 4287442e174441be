"""Chooses a long table's column of critical positions, and checks it against any other such column."""

from itertools import combinations

from ....models.errors import HeadwiseError
from ..cells import find_column, named_column, quoted, span
from ..tables import Table

SAP_POSITION = "disambPosition_0idx"
_SAP_FROM_1 = "disambPosition"
_BASES = {"position_from_1": 1, "position_from_0": 0, SAP_POSITION: 0, _SAP_FROM_1: 1}


def choose_positions(table: Table, named: str | None, notes: list[str]) -> tuple[str, int] | None:
    """The `named` column, or one whose name says where it counts from; and the number of a first word."""
    stated = {column: base for name, base in _BASES.items() if (column := find_column(table, [name]))}
    if named is not None:
        return (column := named_column(table, named, "--region")), stated.get(column, 1)
    from_0, from_1 = find_column(table, [SAP_POSITION]), find_column(table, [_SAP_FROM_1])
    if from_0 and from_1 and _words(table, from_0, 0) == _words(table, from_1, 0):
        # As in the SAP Benchmark's agreement items, where both count from 1.
        stated[from_0] = 1
        notes.append(
            f"Columns {quoted(from_0)} and {quoted(from_1)} are equal, so they cannot count from 0 and from "
            "1. Both are taken to count words from 1."
        )
    for (first, base), (other, other_base) in combinations(stated.items(), 2):
        both = _words(table, first, base), _words(table, other, other_base)
        for row, one, another in zip(table.rows, *both, strict=True):
            if another is not None and one != another:
                raise HeadwiseError(
                    f"{table.source}, row {row}: columns {quoted(first)} (from {base}) and {quoted(other)} "
                    f"(from {other_base}) name different words; correct one, or choose with --region"
                )
    return next(iter(stated.items()), None)


def _words(table: Table, column: str, base: int) -> list[range | None]:
    spans = map(span, table.column(column))
    return [None if each is None else range(each.start - base, each.stop - base) for each in spans]
