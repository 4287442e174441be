"""The redundancy measure: sweeps the ablations, and turns their effects into tidy tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ....metrics.ablations import Ablation, each_unit_and_all
from ....metrics.prefixes import Prefixes, observations, shared_prefixes
from ....metrics.redundancy import (
    ROUNDING,
    Score,
    Support,
    length_contrast,
    redundancy_score,
    redundancy_transition,
    score_support,
)
from ....metrics.statistics import DRAWS, MIN_FOR_INTERVAL
from ....metrics.sweep import Effects, ablation_sweep
from ....models.config import ModelConfig
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus


class Grid(NamedTuple):
    layers: list[int]
    ablations: list[Ablation]
    lengths: list[int]

    def sites(self) -> dict[str, list[int]]:
        """Returns each site's places on the ablation axis."""
        names = dict.fromkeys(each.site for each in self.ablations)
        return {name: [i for i, each in enumerate(self.ablations) if each.site == name] for name in names}


def site_ablations(config: ModelConfig, sites: Sequence[str]) -> list[Ablation]:
    return [ablation for site in sites for ablation in each_unit_and_all(config, site)]


def measure_redundancy(
    model: Measured, corpus: Corpus, *, layers: list[int], sites: Sequence[str], replace: str, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the tables `effects`, `redundancy`, `transitions` and `units`."""
    grid = Grid(layers, site_ablations(model.config, sites), corpus.lengths)
    effects = _sweep(model, "ablating", corpus, grid, replace, seed)
    return {"effects": _effects_table(effects, grid, corpus.counts)} | _score_tables(
        effects, grid, corpus, seed
    )


def baseline_table(
    name: str,
    model: Measured,
    corpus: Corpus,
    *,
    layers: list[int],
    sites: Sequence[str],
    replace: str,
    seed: int,
) -> pd.DataFrame:
    """Returns R under a baseline. For "shuffled", each text's tokens are first put in a random order."""
    grid, scored = Grid(layers, site_ablations(model.config, sites), corpus.lengths), corpus.order
    if name == "shuffled":
        # Copies of a text are shuffled differently, and must not become independent by that.
        scored = list({tuple(corpus.tokens[text]): text for text in corpus.order}.values())
        rng = np.random.default_rng(seed)
        shuffled = {text: rng.permutation(corpus.tokens[text]).tolist() for text in corpus.order}
        corpus = corpus._replace(tokens=[shuffled[text] for text in sorted(shuffled)])
    effects = _sweep(model, f"{name} baseline", corpus, grid, replace, seed)
    return _score_tables(effects, grid, corpus._replace(order=scored), seed)["redundancy"].assign(
        baseline=name
    )


def _sweep(model: Measured, stage: str, corpus: Corpus, grid: Grid, replace: str, seed: int) -> Effects:
    options = {"layers": grid.layers, "bos": corpus.bos, "replace": replace, "seed": seed}
    effects = run_metric(model, stage, ablation_sweep, corpus.in_order(), grid.ablations, **options)
    return Effects(*(each[np.argsort(corpus.order)] for each in effects))


def _effects_table(effects: Effects, grid: Grid, counts: Sequence[int]) -> pd.DataFrame:
    """Returns a row for each site, text, layer, length that the text reaches, and unit."""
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


def _score_tables(effects: Effects, grid: Grid, corpus: Corpus, seed: int) -> dict[str, pd.DataFrame]:
    prefixes = shared_prefixes(corpus.in_order(), grid.lengths)
    scores, transitions, units = [], [], []
    for site, places in grid.sites().items():
        for effect, array in effects._asdict().items():
            for column, layer in enumerate(grid.layers):
                values = array[:, column][np.ix_(corpus.order, places, [n - 1 for n in grid.lengths])]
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
    """Returns each unit's absolute effect, averaged over lengths and the distinct prefixes at each."""
    total, count = np.zeros(values.shape[1]), 0
    for distinct, columns in observations(np.abs(values), prefixes):
        total, count = total + distinct.sum((0, 2)), count + len(distinct) * len(columns)
    return total / (count or np.nan)


def transitions_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    lengths = ("length", "length_low", "length_high", "from_length")
    return pd.DataFrame(rows).astype(dict.fromkeys(lengths, "Int64"))


def _reasons(score: Score, support: Support, units: int) -> np.ndarray:
    """Returns, for each length, why R or its interval is empty."""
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


def length_contrasts(
    effects: pd.DataFrame,
    tokens: Mapping[int, list[int]],
    lengths: list[int],
    seed: int,
    clusters: np.ndarray | None = None,
) -> dict[tuple[str, str], tuple[float, np.ndarray]]:
    """Returns, by site and effect, the length contrast in the first layer of `effects`, and its draws.

    `tokens` holds the texts to use, by number and in the order of resampling. All must reach every length.
    """
    prefixes, contrasts = shared_prefixes(list(tokens.values()), lengths), {}
    for site, effect in product(effects.site.unique(), ROUNDING):
        rows = effects[(effects.site == site) & (effects.layer == effects.layer.min())]
        wide = rows.pivot(index=["text", "length"], columns="unit", values=effect).dropna(axis=1, how="all")
        wide = wide.reindex(pd.MultiIndex.from_product([list(tokens), lengths]))
        values = wide.to_numpy().reshape(len(tokens), len(lengths), wide.shape[1]).swapaxes(1, 2)
        usable = ~np.isnan(values).any((0, 1))  # without BOS the losses have no value at length 1
        contrasts[site, effect] = (np.nan, np.full(DRAWS, np.nan))
        if values.size and usable.any() and wide.shape[1] > 1:
            contrasts[site, effect] = length_contrast(
                values[..., usable],
                np.array(lengths)[usable].tolist(),
                prefixes=prefixes[:, usable],
                clusters=clusters,
                rounding=ROUNDING[effect],
                seed=seed,
            )
    return contrasts
