"""From the sweep's arrays to tidy tables."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ....metrics.ablations import Ablation
from ....metrics.prefixes import Prefixes, observations, shared_prefixes
from ....metrics.redundancy import (
    ROUNDING,
    Score,
    Support,
    redundancy_score,
    redundancy_transition,
    score_support,
)
from ....metrics.statistics import MIN_FOR_INTERVAL
from ....metrics.sweep import Effects


class Grid(NamedTuple):
    layers: list[int]
    ablations: list[Ablation]
    lengths: list[int]

    def sites(self) -> dict[str, list[int]]:
        """Each site's places on the ablation axis."""
        names = dict.fromkeys(each.site for each in self.ablations)
        return {name: [i for i, each in enumerate(self.ablations) if each.site == name] for name in names}


def effects_table(effects: Effects, grid: Grid, counts: Sequence[int]) -> pd.DataFrame:
    """A row for each site, text, layer, length that the text reaches, and unit."""
    lengths = np.array(grid.lengths, np.int32)
    sites = pd.Categorical([each.site for each in grid.ablations], categories=list(grid.sites()))
    numbers = sorted({each.unit for each in grid.ablations if isinstance(each.unit, int)})
    units = pd.Categorical(
        [str(each.unit) for each in grid.ablations], categories=[*map(str, numbers), "all"]
    )
    reached = np.array(counts)[:, None, None, None] >= lengths[:, None]
    parts = []
    for places in grid.sites().values():
        shape = (len(counts), len(grid.layers), len(lengths), len(places))
        text, layer, length, unit = np.nonzero(np.broadcast_to(reached, shape))
        unit, length = np.array(places)[unit], lengths[length]
        columns = {
            "site": sites[unit],
            "text": text.astype(np.int32),
            "layer": np.array(grid.layers, np.int32)[layer],
            "length": length,
            "unit": units[unit],
        }
        values = {name: array[text, layer, unit, length - 1] for name, array in effects._asdict().items()}
        parts.append(pd.DataFrame(columns | values, copy=False))
    return pd.concat(parts, ignore_index=True)


def score_tables(
    effects: Effects, grid: Grid, tokens: Sequence[Sequence[int]], order: Sequence[int], seed: int
) -> dict[str, pd.DataFrame]:
    """`order` lists the texts to score, in the order in which they are resampled."""
    prefixes = shared_prefixes([tokens[text] for text in order], grid.lengths)
    scores, transitions, units = [], [], []
    for site, places in grid.sites().items():
        for effect, array in effects._asdict().items():
            for column, layer in enumerate(grid.layers):
                values = array[:, column][np.ix_(order, places, [n - 1 for n in grid.lengths])]
                key = {"site": site, "effect": effect, "layer": layer}
                score = redundancy_score(values, prefixes=prefixes, rounding=ROUNDING[effect], seed=seed)
                support = score_support(values, prefixes)
                reasons = _reasons(score, support, len(places) - 1)
                columns = {"length": grid.lengths, **score._asdict(), "reason": reasons, **support._asdict()}
                scores.append(pd.DataFrame(key | columns))
                verdict = redundancy_transition(
                    values, grid.lengths, prefixes=prefixes, rounding=ROUNDING[effect], seed=seed
                )
                transitions.append(key | asdict(verdict))
                names = [str(grid.ablations[place].unit) for place in places]
                units.append(pd.DataFrame(key | {"unit": names, "mean_size": _mean_sizes(values, prefixes)}))
    return {
        "redundancy": pd.concat(scores, ignore_index=True),
        "transitions": transitions_table(transitions),
        "units": pd.concat(units, ignore_index=True),
    }


def _mean_sizes(values: np.ndarray, prefixes: Prefixes) -> np.ndarray:
    """Each unit's absolute effect, averaged over lengths and the distinct prefixes at each."""
    total, count = np.zeros(values.shape[1]), 0
    for distinct, columns in observations(np.abs(values), prefixes):
        total, count = total + distinct.sum((0, 2)), count + len(distinct) * len(columns)
    return total / (count or np.nan)


def transitions_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    lengths = ("length", "length_low", "length_high", "from_length")
    return pd.DataFrame(rows).astype(dict.fromkeys(lengths, "Int64"))


def _reasons(score: Score, support: Support, units: int) -> np.ndarray:
    """Why R or its interval is empty."""
    return np.select(
        [
            score.texts == 0,
            np.full(len(score.texts), units == 1),
            np.isnan(score.score),
            score.texts < MIN_FOR_INTERVAL,
            support.distinct_prefixes < MIN_FOR_INTERVAL,
            np.isnan(score.ci_low),
        ],
        [
            "no text has this effect at this length",
            "the site has one unit",
            "single effects are within rounding error of 0",
            "too few texts for an interval",
            "too few texts differ up to this length for an interval",
            "too few texts have any effect for an interval",
        ],
        "",
    )
