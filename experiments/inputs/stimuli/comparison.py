"""Which two of a suite's conditions the cost compares, and at which regions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....models.errors import HeadwiseError
from ..cells import match_name, quoted, span
from .factors import Columns, parse_contrast
from .formulas import Clause, Region


class Comparison(NamedTuple):
    sides: tuple[str, str]  # the conditions; the first should be the more surprising
    regions: tuple[range, range]  # of each side

    def where(self) -> str:
        first, second = (
            f"region {each[0]}" if len(each) == 1 else f"regions {each[0]} to {each[-1]}"
            for each in self.regions
        )
        return first if first == second else f"{first} and {second}"


def choose_comparison(
    source: str,
    clauses: Sequence[Clause],
    conditions: Columns,
    region_names: Mapping[str, str],
    last_region: int,
    contrast: str | None,
    region: str | int | None,
    notes: list[str],
) -> Comparison:
    """The options `contrast` and `region` choose, and the first clause that can fills in the rest."""
    candidates = ((clause, _of_clause(clause, last_region)) for clause in clauses)
    clause, predicted = next((each for each in candidates if each[1]), (None, None))
    sides, regions = predicted or (None, None)
    if contrast is not None:
        sides = parse_contrast(source, contrast, conditions)[1:]
        regions = regions if regions and regions[0] == regions[1] else None
    if region is not None:
        regions = (numbers := _chosen_regions(source, str(region), region_names)), numbers
    if sides is None or regions is None:
        options = []
        if sides is None:
            options.append(
                f"--contrast GARDEN_PATH-CONTROL, from {quoted(*dict.fromkeys(conditions['condition']))}"
            )
        if regions is None:
            names = f", or a name among {quoted(*region_names.values())}" if region_names else ""
            options.append(f"--region with a number{names}")
        raise HeadwiseError(
            f"{source}: no prediction says which two conditions to compare, and where; add "
            + ", and ".join(options)
        )
    chosen = Comparison(sides, regions)
    if clause and contrast is None and (clause is not clauses[0] or not _is_plain(clause)):
        notes.append(
            "The suite's first comparison is not one condition above another, so the cost shows only "
            f"{sides[0]} minus {sides[1]}, at {chosen.where()}. --contrast and --region choose others."
        )
    return chosen


def _is_plain(clause: Clause) -> bool:
    return clause.operator != "=" and len({each.condition for each in clause.regions}) == 2


def _of_clause(clause: Clause, last_region: int) -> Comparison | None:
    """The first condition on each side of the inequality, if its regions are adjacent."""
    by_side: tuple[dict[str, set[int]], ...] = ({}, {})
    for side, terms in ((1, clause.left), (-1, clause.right)):
        for sign, term in terms:
            if isinstance(term, Region):
                is_lesser = (side * sign > 0) == (clause.operator == "<")
                numbers = range(1, last_region + 1) if term.number is None else [term.number]
                by_side[is_lesser].setdefault(term.condition, set()).update(numbers)
    if not all(by_side):
        return None
    (greater, above), (lesser, below) = (next(iter(side.items())) for side in by_side)
    first, second = (range(min(each), max(each) + 1) for each in (above, below))
    if greater == lesser or (len(first), len(second)) != (len(above), len(below)):
        return None
    return Comparison((greater, lesser), (first, second))


def _chosen_regions(source: str, region: str, names: Mapping[str, str]) -> range:
    numbers = {name: number for number, name in names.items()}
    if chosen := span(region) or span(numbers.get(match_name(region, numbers) or "", "")):
        return chosen
    raise HeadwiseError(
        f"{source}: there is no region {quoted(region)}; give a number, a span such as 5-6"
        + (f", or one of {quoted(*numbers)}" if numbers else "")
    )
