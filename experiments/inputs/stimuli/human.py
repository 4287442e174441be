"""Human garden-path effects by item."""

import os
from dataclasses import dataclass, field, replace

from ....models.errors import HeadwiseError
from ..cells import (
    ITEM_NAMES,
    MISSING,
    TYPE_NAMES,
    decimals,
    filled,
    find_column,
    labels,
    need_column,
    quoted,
    whole_number,
)
from ..remarks import in_rows, what_was_read
from ..tables import read_table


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
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was read, and what was left out


def read_human_effects(path: str | os.PathLike[str]) -> HumanEffects:
    """Read columns item, type, region and effect, or the SAP Benchmark's item, coef, ROI and mean.

    Type and region are optional. A row whose effect is empty or NA is left out.
    """
    table = read_table(path, expect=("item", "effect"))
    item = need_column(table, ITEM_NAMES, "holds the items of the stimulus file")
    effect = need_column(table, ("effect", "mean"), "holds garden path minus control")
    kind, region = find_column(table, (*TYPE_NAMES, "coef")), find_column(table, ("region", "ROI"))
    kept = [at for at, cell in enumerate(table.column(effect)) if cell.casefold() not in MISSING]
    if not kept:
        raise HeadwiseError(f"{table.source}: column {quoted(effect)} holds no numbers; fill it in")
    notes = list(table.notes)
    if empty := set(table.rows) - {table.rows[at] for at in kept}:
        notes.append(f"Left out of {table.source}, for want of an effect: {in_rows(list(empty))}.")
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
    example = f"{rows[0].effect:g}, for item {quoted(rows[0].item)}"
    read = what_was_read(len(rows), "human effect", table.source, f"column {quoted(effect)}", example)
    return HumanEffects(table.source, rows, (read, *notes))
