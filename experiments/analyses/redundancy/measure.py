"""The redundancy measure: sweeps the ablations, and turns their effects into tidy tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ....metrics.causal.ablations import (
    ATTENTION_SITES,
    SITES,
    Ablation,
    Effects,
    ablation_sweep,
    check_ablations,
    each_unit_and_all,
)
from ....metrics.statistics.intervals import DRAWS, MIN_FOR_INTERVAL
from ....metrics.statistics.prefixes import Prefixes, observations, shared_prefixes
from ....metrics.statistics.redundancy import (
    ROUNDING,
    Score,
    Support,
    length_contrast,
    redundancy_score,
    redundancy_transition,
    score_support,
)
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...inputs.lists import Names, parse_names
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus
from ..layers import Alike, by_layer
from ..measure import Label, Material, Measure, Reading
from . import report


def parse_sites(asked: Names) -> list[str]:
    if not (sites := parse_names(asked, "site", SITES, all_means=ATTENTION_SITES)):
        raise HeadwiseError(f"choose at least one site from {', '.join(SITES)}")
    return sites


class Sweep(NamedTuple):
    """What to ablate, and what to put in its place."""

    layers: list[int]
    ablations: list[Ablation]
    replace: str = "zero"

    @staticmethod
    def of(config: ModelConfig, group: Alike, replace: str) -> "Sweep":
        check_ablations(config, group.sites, group.layers, replace)
        ablations = [each for site in group.sites for each in each_unit_and_all(config, site, group.layers)]
        return Sweep(group.layers, ablations, replace)

    def sites(self) -> dict[str, list[int]]:
        """Returns each site's places on the ablation axis."""
        names = dict.fromkeys(each.site for each in self.ablations)
        return {name: [i for i, each in enumerate(self.ablations) if each.site == name] for name in names}


def measure_redundancy(model: Measured, corpus: Corpus, *sweeps: Sweep, seed: int) -> dict[str, pd.DataFrame]:
    """Returns the tables `effects`, `redundancy`, `transitions` and `units`."""
    parts = [
        {"effects": _effects_table(effects, sweep, corpus)} | _score_tables(effects, sweep, corpus, seed)
        for sweep, effects in _each_sweep(model, "ablating", corpus, sweeps, seed)
    ]
    keys = {name: ("site", "text" if name == "effects" else "effect") for name in parts[0]}
    return {name: by_layer([each[name] for each in parts], *keys[name]) for name in keys}


def baseline_table(name: str, model: Measured, corpus: Corpus, *sweeps: Sweep, seed: int) -> pd.DataFrame:
    """Returns R under a baseline. For "shuffled", each text's tokens are first put in a random order."""
    scored = corpus.order
    if name == "shuffled":
        # Copies of a text are shuffled differently, and must not become independent by that.
        scored = list({tuple(corpus.tokens[text]): text for text in corpus.order}.values())
        rng = np.random.default_rng(seed)
        shuffled = {text: rng.permutation(corpus.tokens[text]).tolist() for text in corpus.order}
        corpus = corpus._replace(tokens=[shuffled[text] for text in sorted(shuffled)])
    parts = [
        _score_tables(effects, sweep, corpus._replace(order=scored), seed)["redundancy"]
        for sweep, effects in _each_sweep(model, f"{name} baseline", corpus, sweeps, seed)
    ]
    return by_layer(parts, "site", "effect").assign(baseline=name)


def _each_sweep(
    model: Measured, stage: str, corpus: Corpus, sweeps: Sequence[Sweep], seed: int
) -> Iterator[tuple[Sweep, Effects]]:
    for sweep in sweeps:
        options = sweep._asdict() | {"bos": corpus.bos, "seed": seed, "predicts": True}
        named = stage + f", from layer {sweep.layers[0]}" * (len(sweeps) > 1)
        effects = run_metric(model, named, ablation_sweep, corpus.in_order(), **options)
        yield sweep, Effects(*(each[np.argsort(corpus.order)] for each in effects))


def _effects_table(effects: Effects, sweep: Sweep, corpus: Corpus) -> pd.DataFrame:
    """Returns a row for each site, text, layer, length that the text reaches, and unit."""
    counts, lengths = corpus.counts, np.array(corpus.lengths, np.int32)
    sites = pd.Categorical([each.site for each in sweep.ablations], categories=list(sweep.sites()))
    numbers = sorted({each.unit for each in sweep.ablations if isinstance(each.unit, int)})
    units = pd.Categorical(
        [str(each.unit) for each in sweep.ablations], categories=[*map(str, numbers), "all"]
    )
    reached = np.array(counts)[:, None, None, None] >= lengths[:, None]
    parts = []
    for places in sweep.sites().values():
        shape = (len(counts), len(sweep.layers), len(lengths), len(places))
        text, layer, length, unit = np.nonzero(np.broadcast_to(reached, shape))
        unit, length = np.array(places)[unit], lengths[length]
        columns = {
            "site": sites[unit],
            "text": text.astype(np.int32),
            "layer": np.array(sweep.layers, np.int32)[layer],
            "length": length,
            "unit": units[unit],
        }
        values = {name: array[text, layer, unit, length - 1] for name, array in effects._asdict().items()}
        parts.append(pd.DataFrame(columns | values, copy=False))
    return pd.concat(parts, ignore_index=True)


def _score_tables(effects: Effects, sweep: Sweep, corpus: Corpus, seed: int) -> dict[str, pd.DataFrame]:
    lengths, prefixes = corpus.lengths, shared_prefixes(corpus.in_order(), corpus.lengths)
    scores, transitions, units, at = [], [], [], [n - 1 for n in lengths]
    for prediction, (site, places) in enumerate(sweep.sites().items(), len(sweep.ablations)):
        names = [str(sweep.ablations[place].unit) for place in places]
        for (effect, array), (column, layer) in product(effects._asdict().items(), enumerate(sweep.layers)):
            values = array[:, column][np.ix_(corpus.order, places, at)]
            key = {"site": site, "effect": effect, "layer": layer}
            options = {"prefixes": prefixes, "rounding": ROUNDING[effect], "seed": seed}
            score, support = redundancy_score(values, **options), score_support(values, prefixes)
            reasons = _reasons(score, support, len(places) - 1)
            columns = {"length": lengths, **score._asdict(), "reason": reasons, **support._asdict()}
            predicted = values.copy()
            predicted[:, -1] = array[:, column, prediction][np.ix_(corpus.order, at)]
            scores.append(
                pd.DataFrame(key | columns | {"additive_null": redundancy_score(predicted, **options).score})
            )
            transitions.append(key | asdict(redundancy_transition(values, lengths, **options)))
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
    few_differ = support.distinct_prefixes < MIN_FOR_INTERVAL
    reasons = {  # the first that holds is given
        "no text has this effect at this length": score.texts == 0,
        "the site has one unit": np.full(len(score.texts), units == 1),
        "single effects are within rounding error of 0": np.isnan(score.score),
        "too few texts for an interval": score.texts < MIN_FOR_INTERVAL,
        "too few texts differ up to this length for an interval": few_differ,
        "too few texts have any effect for an interval": np.isnan(score.ci_low),
    }
    return np.select(list(reasons.values()), list(reasons), "")


def length_contrasts(
    effects: pd.DataFrame, texts: Mapping[int, list[int]], lengths: list[int], seed: int, clusters: Any = None
) -> dict[tuple[str, str], tuple[float, np.ndarray]]:
    """Returns, by site and effect, the length contrast in the first layer of `effects`, and its draws.

    `texts` holds the tokens by text, in the order of resampling. Each text must reach every length.
    """
    order, prefixes, contrasts = list(texts), shared_prefixes(list(texts.values()), lengths), {}
    for site, effect in product(effects.site.unique(), ROUNDING):
        rows = effects[(effects.site == site) & (effects.layer == effects.layer.min())]
        wide = rows.pivot(index=["text", "length"], columns="unit", values=effect).dropna(axis=1, how="all")
        wide = wide.reindex(pd.MultiIndex.from_product([order, lengths]))
        values = wide.to_numpy().reshape(len(order), len(lengths), wide.shape[1]).swapaxes(1, 2)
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


def _read(model: Decoder, material: Material) -> Reading:
    """Ablates at the head site, whose number of units does not change with the KV ratio."""
    corpus, seed = material.corpus, material.seed
    sweep = Sweep([material.layer], each_unit_and_all(model.config, "head", [material.layer]))
    tables = measure_redundancy(model, corpus, sweep, seed=seed)
    reading = Reading(tables={name: tables[name] for name in ("redundancy", "transitions")})
    contrasts = length_contrasts(tables["effects"], dict(enumerate(corpus.tokens)), corpus.lengths, seed)
    for (_, effect), (contrast, draws) in contrasts.items():
        reading.numbers[f"contrast_{effect}"], reading.draws[f"contrast_{effect}"] = contrast, draws.tolist()
    return reading


MEASURE = Measure(
    "redundancy",
    _read,
    lambda config, material: config.check_layer(material.layer),
    {
        "contrast_kl": Label(
            "rise of head redundancy with length",
            "log ratio",
            figure="contrast",
            in_table=True,
            in_finding=True,
        ),
        **dict.fromkeys(("contrast_loss", "contrast_token_loss"), Label()),
    },
    report.study_sections,
    report.study_notes,
    ablates=True,
)
