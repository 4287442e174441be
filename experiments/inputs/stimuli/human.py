"""Human garden-path effects by item."""

import os
from dataclasses import dataclass, replace

from ....models.errors import HeadwiseError
from ..tables import read_table
from .cells import (
    ITEM_NAMES,
    TYPE_NAMES,
    decimals,
    filled,
    find_column,
    labels,
    need_column,
    quoted,
    whole_number,
)

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


@dataclass(frozen=True)
class HumanEffect:
    item: str
    type: str | None  # None if the file has no such column
    region: int  # 0 is critical, 1 and 2 are the spill-over words
    effect: float


@dataclass(frozen=True)
class HumanEffects:
    source: str  # the file's name
    rows: tuple[HumanEffect, ...]


def read_human_effects(path: str | os.PathLike[str]) -> HumanEffects:
    """Read columns item, type, region and effect, or the SAP Benchmark's item, coef, ROI and mean.

    Type and region are optional. A row whose effect is empty or NA is left out.
    """
    table = read_table(path, expect=("item", "effect"))
    item = need_column(table, ITEM_NAMES, "holds the items of the stimulus file")
    effect = need_column(table, ("effect", "mean"), "holds garden path minus control")
    kind, region = find_column(table, (*TYPE_NAMES, "coef")), find_column(table, ("region", "ROI"))
    kept = [at for at, cell in enumerate(table.column(effect)) if cell.casefold() not in _MISSING]
    if not kept:
        raise HeadwiseError(f"{table.source}: column {quoted(effect)} holds no numbers; fill it in")
    table = replace(
        table, cells=tuple(table.cells[at] for at in kept), rows=tuple(table.rows[at] for at in kept)
    )

    items = labels(filled(table, item))
    # SAP names a coefficient GPE_NPZ, for the garden-path effect of the type NPZ.
    types = labels(cell.removeprefix("GPE_") for cell in filled(table, kind)) if kind else [None] * len(kept)
    regions = filled(table, region) if region else ["0"] * len(kept)
    effects = decimals(table.column(effect), table.rows, table.source)
    first: dict[tuple[str, str | None, int], int] = {}
    for row, label, type_, cell in zip(table.rows, items, types, regions, strict=True):
        where, number = f"{table.source}, row {row}", whole_number(cell)
        if number is None or number > 2:
            raise HeadwiseError(
                f"{where}: there is no region {quoted(cell)}; write 0 for the critical region, 1 or 2 for "
                "a spill-over word"
            )
        if (label, type_, number) in first:
            raise HeadwiseError(
                f"{where}: item {quoted(label)} repeats row {first[label, type_, number]}; keep one mean "
                "effect for each item, type and region"
            )
        first[label, type_, number] = row
    rows = tuple(HumanEffect(*key, value) for key, value in zip(first, effects, strict=True))
    return HumanEffects(table.source, rows)
