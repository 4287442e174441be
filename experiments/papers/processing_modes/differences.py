"""Paired differences between models."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from ....metrics.statistics.intervals import interval
from ....metrics.statistics.paired import Paired, holm, paired_test
from ...analyses.garden_path.pairs import pooled
from .entries import PROTOCOLS, Entry, having

COSTS = {"surprisal": "cost", "surprisal_corrected": "cost_corrected"}


def cost_difference(first: Entry, second: Entry, measure: str, seed: int) -> Paired:
    """Tests the difference in cost, taken within pair and then pooled within item."""
    a, b = (each.results["garden-path"]["items"] for each in (first, second))
    return paired_test(pooled(a, (a[COSTS[measure]] - b[COSTS[measure]]).to_numpy()), seed=seed)


def cost_differences(entries: Sequence[Entry], seed: int) -> pd.DataFrame:
    rows = [
        (b.name, a.name, measure, *cost_difference(b, a, measure, seed))
        for a, b in combinations(having(entries, "garden-path"), 2)
        for measure in COSTS
    ]
    table = pd.DataFrame(rows, columns=["model", "against", "measure", *Paired._fields]).rename(
        columns={"mean": "difference"}
    )
    return table.assign(p_holm=table.groupby("measure").p.transform(lambda p: holm(p.to_numpy())))


def contrasts_table(entries: Sequence[Entry]) -> pd.DataFrame:
    """Returns each model's length contrast, with `against` empty, and the difference for each two models."""
    rows = []
    for protocol in PROTOCOLS:
        measured = [each for each in entries if protocol in each.contrasts]
        for a, b in [*((None, each) for each in measured), *combinations(measured, 2)]:
            value, draws = b.contrasts[protocol]
            base, base_draws = a.contrasts[protocol] if a else (0, np.zeros(1))
            rows.append((b.name, a.name if a else "", *protocol, value - base, *interval(draws - base_draws)))
    return pd.DataFrame(rows, columns=["model", "against", "site", "effect", "contrast", "ci_low", "ci_high"])
