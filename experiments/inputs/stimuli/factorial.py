"""The main effects and interactions of a factorial design, as weights within each item."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

from ..cells import quoted
from .factors import Design
from .records import Contrast, Sentence

_MOST_CELLS = 64  # the number of weights grows with the square of this


class _Factor(NamedTuple):
    prefix: str  # of its contrasts' names
    column: Sequence[str]
    levels: Sequence[str]  # each of the later ones is subtracted from the first


def factorial_contrasts(
    sentences: Sequence[Sentence], design: Design, notes: list[str]
) -> tuple[Contrast, ...]:
    factors = _crossed(sentences, design) if len(design.factors) > 1 else _from_condition_names(design)
    if len(factors) < 2:
        return ()
    size = math.prod(len(factor.levels) for factor in factors)
    if size > _MOST_CELLS:
        notes.append(f"Main effects and interactions are left out: the design has over {_MOST_CELLS} cells.")
        return ()
    items: dict[tuple[str, str], list[tuple[tuple[str, ...], int]]] = {}
    for index, sentence in enumerate(sentences):
        if sentence.critical and all(factor.column[index] in factor.levels for factor in factors):
            cell = tuple(factor.column[index] for factor in factors)
            items.setdefault((sentence.item, sentence.type), []).append((cell, index))
    complete = {key: dict(cells) for key, cells in items.items() if len(cells) == len(dict(cells)) == size}
    if lacking := [item for item, kind in items if (item, kind) not in complete]:
        notes.append(
            f"Main effects and interactions leave out items that lack one critical region in each of the "
            f"{size} conditions: {quoted(*lacking)}."
        )
    return tuple(
        Contrast(name, item, kind, {cells[cell]: weight for cell, weight in weights.items()})
        for name, weights in _effects(factors)
        for (item, kind), cells in complete.items()
    )


def _crossed(sentences: Sequence[Sentence], design: Design) -> list[_Factor]:
    """The contrasted factor, and the others that vary within an item."""
    sides = (design.garden_path, design.control)
    factors = [_Factor(f"{design.contrasted}: ", design.factors[design.contrasted], sides)]
    compared = [index for index, level in enumerate(factors[0].column) if level in sides]
    for name, column in design.factors.items():
        seen = {(sentences[index].item, sentences[index].type, column[index]) for index in compared}
        if name != design.contrasted and len(seen) > len({each[:2] for each in seen}):
            # Sorted, so that an effect's sign does not depend on the order of the rows.
            factors.append(_Factor(f"{name}: ", column, sorted({each[2] for each in seen}, key=str.casefold)))
    return factors


def _from_condition_names(design: Design) -> list[_Factor]:
    """The factors of names such as ambig_comma, if every combination of their parts occurs."""
    conditions = design.factors[design.contrasted]
    for separator in "_-/. ":
        parts = {name: name.split(separator) for name in conditions}
        if len({len(each) for each in parts.values()}) > 1:
            continue
        factors = []
        for at, first in enumerate(parts[design.garden_path]):
            if rest := sorted({each[at] for each in parts.values()} - {first}):
                factors.append(_Factor("", [parts[name][at] for name in conditions], [first, *rest]))
        if len(factors) > 1 and math.prod(len(factor.levels) for factor in factors) == len(parts):
            # Parts such as yes_no recur across factors, and would give two effects one name.
            if len({tuple(sorted(factor.levels)) for factor in factors}) < len(factors):
                return [factor._replace(prefix=f"factor {n}: ") for n, factor in enumerate(factors, 1)]
            return factors
    return []


def _effects(factors: Sequence[_Factor]) -> Iterator[tuple[str, dict[tuple[str, ...], float]]]:
    """Each effect's name and weights: differences over its own factors, means over the rest."""
    for order in range(1, len(factors) + 1):
        for chosen in combinations(range(len(factors)), order):
            for subtracted in product(*(factors[at].levels[1:] for at in chosen)):
                codes = [dict.fromkeys(factor.levels, 1 / len(factor.levels)) for factor in factors]
                names = []
                for at, level in zip(chosen, subtracted, strict=True):
                    prefix, _, (first, *_) = factors[at]
                    codes[at] = {first: 1.0, level: -1.0}
                    names.append(f"{prefix}{first} minus {level}")
                weights = {
                    cell: math.prod(code[level] for code, level in zip(codes, cell, strict=True))
                    for cell in product(*codes)
                }
                yield names[0] if order == 1 else " × ".join(f"({name})" for name in names), weights
