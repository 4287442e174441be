"""Which columns are factors, and which two levels the cost compares."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_high

from ....models.errors import HeadwiseError
from ..cells import labels, match_name, quoted
from ..headers import header_key
from .records import UNTYPED, Sentence

Columns = Mapping[str, Sequence[str]]  # each sentence's cell, by header

# Levels whose names say which is the garden path. Any others could give the cost the wrong sign.
_GARDEN_PATHS = {"gardenpath", "gp", "ambiguous", "ambig", "amb"}
_CONTROLS = {"control", "ctrl", "nongardenpath", "nongp", "unambiguous", "unambig", "unamb", "uamb"}


@dataclass(frozen=True)
class Design:
    factors: Columns
    types: Sequence[str]
    contrasted: str  # one of the factors
    garden_path: str  # two of its levels
    control: str

    def __str__(self) -> str:
        difference = f"{self.garden_path} minus {self.control}"
        return difference if self.contrasted == "condition" else f"{self.contrasted}: {difference}"


def choose_design(
    source: str,
    sentences: Sequence[Sentence],
    type_name: str | None,
    factors: str | Sequence[str] | None,
    contrast: str | None,
    notes: list[str],
) -> Design:
    columns = {name: labels(each.columns[name] for each in sentences) for name in sentences[0].columns}
    if not columns:
        raise HeadwiseError(f"{source}: no column tells an item's sentences apart; add one named 'condition'")
    names = factors.split(",") if isinstance(factors, str) else factors or ()
    given = {name: columns[name] for name in (_column(source, name, columns) for name in names)}
    if contrast is None:
        contrasted, *levels = _evident_contrast(source, given, columns)
    else:
        contrasted, *levels = parse_contrast(source, contrast, columns)
    if type_name is None or type_name in (contrasted, *given):
        type_name, types = None, [UNTYPED] * len(sentences)
    else:
        types = columns.pop(type_name)

    compared = [index for index, level in enumerate(columns[contrasted]) if level in levels]
    if not given:
        sizes = Counter((sentences[index].item, types[index]) for index in compared)
        cells = {name: [column[index] for index in compared] for name, column in columns.items()}
        inferred = _other_factors(source, cells, contrasted, median_high(sizes.values()))
        given = {name: columns[name] for name in inferred}
        if inferred:
            notes.append(f"The factors are taken to be {quoted(contrasted, *given)}; --factors names others.")
    design = Design({contrasted: columns[contrasted], **given}, types, contrasted, *levels)

    for name, column in {**design.factors, type_name or "type": types}.items():
        for index in range(len(sentences)) if name == contrasted else compared:
            if not column[index]:
                raise HeadwiseError(
                    f"{source}, row {sentences[index].row}: column {quoted(name)} is empty; fill it in or "
                    "delete the row"
                )
    return design


def parse_contrast(source: str, contrast: str, columns: Columns) -> tuple[str, str, str]:
    """The factor and levels of `factor=a-b` or `a-b`. A level may itself hold a hyphen."""
    name, named, difference = contrast.partition("=")
    searched = [_column(source, name, columns)] if named else list(columns)
    difference = difference if named else contrast
    cuts = [hyphen.start() for hyphen in re.finditer("[-–−]", difference[:1000])]
    fits: set[tuple[str, str, str]] = set()
    for factor in searched:
        levels = set(columns[factor]) - {""}
        for cut in cuts:
            first, second = match_name(difference[:cut], levels), match_name(difference[cut + 1 :], levels)
            if first and second and first != second:
                fits.add((factor, first, second))
    if len(fits) == 1:
        return fits.pop()
    raise HeadwiseError(
        f"{source}: --contrast {quoted(contrast)} {'fits several ways' if fits else 'names no two levels'}; "
        f"write FACTOR=GARDEN_PATH-CONTROL, from {_choices({name: columns[name] for name in searched})}"
    )


def _column(source: str, name: str, columns: Columns) -> str:
    if column := match_name(name, columns):
        return column
    raise HeadwiseError(f"{source}: {quoted(name)} is not a factor column; choose among {quoted(*columns)}")


def _evident_contrast(source: str, given: Columns, columns: Columns) -> tuple[str, str, str]:
    for searched in (given, columns):  # the contrasted factor need not be repeated in --factors
        fits = {}
        for name, column in searched.items():
            garden_paths = [level for level in set(column) if header_key(level) in _GARDEN_PATHS]
            controls = [level for level in set(column) if header_key(level) in _CONTROLS]
            if len(garden_paths) == len(controls) == 1:
                # Two columns that sort the sentences alike are one factor.
                sides = tuple((level in garden_paths, level in controls) for level in column)
                fits.setdefault(sides, (name, garden_paths[0], controls[0]))
        if len(fits) == 1:
            return fits.popitem()[1]
    raise HeadwiseError(
        f"{source}: cannot tell which sentences are the garden paths; add --contrast "
        f"FACTOR=GARDEN_PATH-CONTROL, from {_choices(given or columns)}"
    )


def _other_factors(source: str, columns: Columns, contrasted: str, size: int) -> list[str]:
    """The columns that tell apart the pairs of an item, which as a rule has `size` sentences."""
    if size <= 2:
        return []
    counts: dict[str, int] = {}
    for name, column in columns.items():
        count = len(set(column))
        crossed = len(set(zip(column, columns[contrasted], strict=True))) == 2 * count
        if crossed and 1 < count <= (size + 1) // 2:
            counts[name] = count
    if len(counts) > 1 and 2 * math.prod(counts.values()) != size:
        raise HeadwiseError(
            f"{source}: items have {size} sentences, and any of {quoted(*counts)} could be a factor; name "
            "the factors with --factors"
        )
    return list(counts)


def _choices(columns: Columns) -> str:
    """The likeliest factors and their levels: `condition`, then filled columns with few levels."""
    levels = {name: list(dict.fromkeys(column)) for name, column in columns.items()}
    rank = {
        name: (len(each) < 2, name != "condition", "" in each, len(each)) for name, each in levels.items()
    }
    names = sorted(rank, key=rank.__getitem__)
    return " or ".join(f"{quoted(name)} ({quoted(*levels[name])})" for name in names[:4])
