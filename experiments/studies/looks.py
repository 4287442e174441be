"""The numbers of seeds at which a study's folder has given verdicts: each is a chance of a false one."""

from collections.abc import Callable
from functools import partial

import pandas as pd

from ...weights.files.hosts import on_first
from ..runs.folder import RunFolder

Tables = dict[str, pd.DataFrame]


def at_this_look(folder: RunFolder, part: str, seeds: int, tabulate: Callable[[int], Tables]) -> Tables:
    """Returns `tabulate(look)`, where the first look is 1. To see as many seeds again is the same look.

    `part` is the kind of model, since the gating study's two kinds have their own seeds.
    """
    if seeds == 1:  # nothing is tested over seeds
        return tabulate(1)
    stored = folder.parts("looks")
    earlier = stored.remember(part, lambda: on_first(partial(_in_the_tables, folder, part)))
    looks = list(dict.fromkeys([*earlier, seeds]))
    tables = tabulate(looks.index(seeds) + 1)
    if tables["differences"].p.notna().any():
        stored.remember(part, lambda: looks, stale=True)
    return tables


def _in_the_tables(folder: RunFolder, part: str) -> list[int]:
    """A folder of release 0.2.0 or earlier shows only its last look."""
    if not folder.is_intact("runs.csv"):
        return []
    runs = pd.read_csv(folder.path / "runs.csv")
    seeds = (runs[runs.part == part] if "part" in runs else runs).seed.nunique()
    return [seeds] if seeds > 1 else []
