"""The numbers of seeds at which a study's folder has given verdicts: each is a chance of a false one."""

from collections.abc import Callable

import pandas as pd

from ..runs.folder import RunFolder

Tables = dict[str, pd.DataFrame]


def at_this_look(folder: RunFolder, part: str, seeds: int, tabulate: Callable[[int], Tables]) -> Tables:
    """Returns `tabulate(look)`, where the first look is 1. To see as many seeds again is the same look.

    `part` is the kind of model, since the gating study's two kinds have their own seeds.
    """
    if seeds == 1:  # nothing is tested over seeds
        return tabulate(1)
    stored = folder.parts("looks")
    looks = list(dict.fromkeys([*(stored.recall(part) or ()), seeds]))
    tables = tabulate(looks.index(seeds) + 1)
    if tables["differences"].p.notna().any():
        stored.remember(part, lambda: looks, stale=True)
    return tables
