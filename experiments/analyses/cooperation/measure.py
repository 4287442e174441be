"""The cooperation measure: removes the coalitions, and turns their effects into tidy tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ....metrics.causal.ablations import check_ablations, unit_count
from ....metrics.causal.coalitions import CoalitionEffects, Orders, check_coalitions, coalition_sweep
from ....metrics.statistics.cooperation import (
    Cooperation,
    cooperation_contrast,
    cooperation_ratio,
    cooperation_transition,
    pooled_cooperation,
    spare_units,
)
from ....metrics.statistics.intervals import DRAWS, interval, studentised_means
from ....metrics.statistics.prefixes import Prefixes, count_distinct, shared_prefixes
from ....metrics.statistics.transition import MIN_TEXTS
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.errors import HeadwiseError
from ...inputs.lists import format_numbers
from ...runs.result import stacked
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus
from ..layers import alike_layers
from ..measure import POSITIVE, Label, Material, Measure, Reading
from ..redundancy.measure import transitions_table
from . import report
from .terms import KEYS

REPLACEMENTS = ("mean", "zero", "resample")  # the first that was asked for leads a report
_EFFECTS = CoalitionEffects._fields[:4]


class CooperationPlan(NamedTuple):
    """What to remove, what to put in its place, and in which combinations."""

    layers: list[int]
    sites: list[str]
    replacements: list[str]
    orders: Orders = 1
    interactions: bool = False

    def check(self, config: ModelConfig) -> list[str]:
        """Returns notes on the layers that are left out."""
        groups, notes = alike_layers(config, self.sites, self.layers, least=2)
        for layers, sites in groups:
            for name in self.replacements:
                check_ablations(config, sites, layers, name)
            for name in sites:
                check_coalitions(config, name, self.orders, layers)
        return notes

    def by_size(self, config: ModelConfig, site: str) -> dict[int, list[int]]:
        """Returns the layers in which a site is measured, by their number of units."""
        layers: dict[int, list[int]] = {}
        for group in alike_layers(config, self.sites, self.layers, least=2)[0]:
            if site in group.sites:
                layers.setdefault(unit_count(config, site, group.layers), []).extend(group.layers)
        return layers

    def tables(self) -> list[str]:
        optional = {"shapley": self.orders, "damage": self.orders, "pairs": self.interactions}
        return [
            "effects",
            "cooperation",
            "layers",
            "transitions",
            *(name for name in optional if optional[name]),
        ]


def measure_cooperation(
    model: Measured, corpus: Corpus, plan: CooperationPlan, *, seed: int
) -> dict[str, pd.DataFrame]:
    """Returns the tables that `plan.tables()` names."""
    prefixes = shared_prefixes(corpus.in_order(), corpus.lengths)
    parts: dict[str, dict[tuple[str, str, int], pd.DataFrame]] = {name: {} for name in plan.tables()}
    for replace, site in product(plan.replacements, plan.sites):
        by_size, measured = plan.by_size(model.config, site), {}
        for units, layers in by_size.items():
            stage = f"{site}, {replace} replacement" + f", {units} units" * (len(by_size) > 1)
            by_layer = _by_layer(model, stage, corpus, plan._replace(layers=layers), replace, site, seed)
            measured |= {layer: (units, each) for layer, each in zip(layers, by_layer, strict=True)}
        for layer, (units, effects) in sorted(measured.items()):
            for name, table in _layer_tables(effects, units, corpus, prefixes, seed):
                parts[name][replace, site, layer] = table
    tables = {name: stacked(by_key, KEYS) for name, by_key in parts.items()}
    effects = tables["effects"].sort_values(
        ["replace", "site", "text"],
        kind="stable",
        key=lambda column: column if column.name == "text" else pd.Series(column.factorize()[0]),
        ignore_index=True,
    )
    return tables | {"effects": effects[["replace", "site", "text", "layer", "length", *_EFFECTS]]}


def _by_layer(
    model: Measured, stage: str, corpus: Corpus, plan: CooperationPlan, replace: str, site: str, seed: int
) -> list[CoalitionEffects]:
    """Returns each layer's effects at the corpus's lengths, with the texts in the order of resampling."""
    options = {"layers": plan.layers, "bos": corpus.bos, "site": site, "replace": replace, "seed": seed}
    options |= {"orders": plan.orders, "interactions": plan.interactions}
    measured = run_metric(model, stage, coalition_sweep, corpus.in_order(), **options)
    at = np.array(corpus.lengths) - 1
    return [
        CoalitionEffects(*(each[:, place][..., at] for each in measured)) for place in range(len(plan.layers))
    ]


def _layer_tables(
    effects: CoalitionEffects, units: int, corpus: Corpus, prefixes: Prefixes, seed: int
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields the name and the rows of each table, for one layer's `effects`."""
    lengths, order = np.array(corpus.lengths), np.array(corpus.order)
    text, column = np.nonzero(np.array(corpus.counts)[order, None] >= lengths)
    values = {name: getattr(effects, name)[text, column] for name in _EFFECTS}
    yield "effects", pd.DataFrame({"text": order[text], "length": lengths[column], **values})
    yield "layers", _over_all_lengths(effects, lengths, prefixes, seed)
    yield "transitions", transitions_table([_transition(effects, corpus.lengths, prefixes, seed)])

    def means(name: str, values: np.ndarray, **labels: Sequence[int] | np.ndarray) -> pd.DataFrame:
        estimates = studentised_means(values, prefixes, seed).swapaxes(1, 2).reshape(3, -1)
        columns = {label: np.tile(each, len(lengths)) for label, each in labels.items()}
        columns |= dict(zip((name, "ci_low", "ci_high"), estimates, strict=True))
        return pd.DataFrame({"length": lengths.repeat(values.shape[1]), **columns})

    spare = np.full(len(lengths), np.nan)
    if effects.shapley.size:
        yield "shapley", means("shapley", effects.shapley, unit=range(units))
        damage = means("damage", effects.damage, removed=range(units + 1))
        curves = damage.damage.to_numpy().reshape(len(lengths), -1)
        spare = spare_units(curves.T)
        whole = np.where(np.isnan(spare), np.nan, curves[:, -1])
        yield (
            "damage",
            damage.assign(share=(curves / whole[:, None]).ravel(), ci_low=damage.ci_low.clip(lower=0)),
        )
    if effects.pairs.size:
        unit, other = np.array(list(combinations(range(units), 2))).T
        yield "pairs", means("interaction", effects.pairs, unit=unit, other=other)
    scores = cooperation_ratio(*effects[:3], prefixes=prefixes, seed=seed)._asdict()
    table = pd.DataFrame({"length": lengths, **scores, "units": units, "spare": spare})
    yield "cooperation", table.astype({"spare": "Int64"})


def _pooled(effects: CoalitionEffects, chosen: np.ndarray, prefixes: Prefixes, seed: int) -> Cooperation:
    """Pools the `chosen` lengths, on the texts that reach the last of them."""
    cells = np.ix_(~np.isnan(effects.kl_all[:, chosen]).any(1), chosen)
    return pooled_cooperation(*(each[cells] for each in effects[:3]), prefixes=prefixes[cells], seed=seed)


def _over_all_lengths(
    effects: CoalitionEffects, lengths: np.ndarray, prefixes: Prefixes, seed: int
) -> pd.DataFrame:
    """Returns one row: the verdict on the lengths at which 16 texts differ, or failing that the most do."""
    distinct = count_distinct(prefixes, ~np.isnan(effects.kl_all))
    chosen = distinct >= min(MIN_TEXTS, distinct.max())
    pooled = pd.DataFrame(_pooled(effects, chosen, prefixes, seed)._asdict())
    table = pooled.drop(columns="texts").rename(columns={"distinct_prefixes": "openings"})
    return pd.concat([pd.Series([format_numbers(lengths[chosen].tolist())], name="lengths"), table], axis=1)


def _transition(
    effects: CoalitionEffects, lengths: list[int], prefixes: Prefixes, seed: int
) -> dict[str, Any]:
    """Returns the test of a transition, the verdict on each side of any step, and the length contrast."""
    test = cooperation_transition(effects.kl_all, effects.kl_additive, lengths, prefixes=prefixes, seed=seed)
    sides = {"before": None, "after": None}
    if test.verdict == "step":
        after, left_out = np.array(lengths) >= test.length, np.array(lengths) < test.from_length
        for side, chosen in {"before": ~after & ~left_out, "after": after}.items():
            sides[side] = _pooled(effects, chosen, prefixes, seed).verdict.item()
    value, draws = np.nan, np.full(DRAWS, np.nan)
    if (reaching := ~np.isnan(effects.kl_all[:, -1])).any():
        whole, predicted = effects.kl_all[reaching], effects.kl_additive[reaching]
        value, draws = cooperation_contrast(whole, predicted, lengths, prefixes=prefixes[reaching], seed=seed)
    low, high = interval(draws)
    return asdict(test) | sides | {"contrast": value, "contrast_low": low, "contrast_high": high}


def by_text_and_length(rows: pd.DataFrame, column: str, texts: list[int], lengths: list[int]) -> np.ndarray:
    """Returns a column of a table of effects, which has one row for each text and length, as an array."""
    return (
        rows.pivot(index="text", columns="length", values=column)
        .reindex(index=texts, columns=lengths)
        .to_numpy(float)
    )


def ratio_contrasts(
    effects: pd.DataFrame, texts: Mapping[int, list[int]], lengths: list[int], seed: int, clusters: Any = None
) -> dict[str, tuple[float, np.ndarray]]:
    """Returns, by replacement, the ratio's length contrast in the first layer of `effects`, and its draws.

    `effects` are those of one site. The other arguments are those of R's `length_contrasts`.
    """
    prefixes, contrasts = shared_prefixes(list(texts.values()), lengths), {}
    for replace, rows in effects[effects.layer == effects.layer.min()].groupby("replace", sort=False):
        whole, predicted = (by_text_and_length(rows, name, list(texts), lengths) for name in _EFFECTS[:2])
        contrasts[replace] = (np.nan, np.full(DRAWS, np.nan))
        if whole.size and not np.isnan(whole).any():
            contrasts[replace] = cooperation_contrast(
                whole, predicted, lengths, prefixes=prefixes, clusters=clusters, seed=seed
            )
    return contrasts


def _plan(material: Material) -> CooperationPlan:
    return CooperationPlan([material.layer], ["head"], ["mean", "zero"])


def _read(model: Decoder, material: Material) -> Reading:
    """The numbers are under mean replacement. The tables have zeroing too."""
    corpus, seed = material.corpus, material.seed
    if model.config.layer(material.layer).mixer == "convolution":
        return Reading(dict.fromkeys(_LABELS, np.nan))
    tables = measure_cooperation(model, corpus, _plan(material), seed=seed)
    scores, pooled = (tables[name][tables[name]["replace"] == "mean"] for name in ("cooperation", "layers"))
    contrasts = ratio_contrasts(tables["effects"], dict(enumerate(corpus.tokens)), corpus.lengths, seed)
    contrast, draws = contrasts["mean"]
    with np.errstate(divide="ignore"):
        log_ratio = np.log(pooled.ratio.item())
    return Reading(
        {
            "cooperation_log_ratio": log_ratio,
            "cooperation_contrast": contrast,
            "nonadditive_share": pooled.nonadditive_share.item(),
            "spare_heads": scores.spare.astype(float).iloc[-1],
        },
        {
            "cooperation": tables["cooperation"],
            "cooperation_layers": tables["layers"],
            "cooperation_transitions": tables["transitions"],
        },
        {"cooperation_contrast": draws.tolist()},
    )


def _check(config: ModelConfig, material: Material) -> None:
    if config.layer(material.layer).mixer != "convolution":  # which has no heads, and gets empty numbers
        _plan(material).check(config)
    if len(material.corpus.tokens) < 2:
        raise HeadwiseError("the measure cooperation needs two held-out texts; raise data.samples")


_LABELS = {
    "cooperation_log_ratio": Label("damage ratio of the heads", "log ratio", figure="cooperation"),
    "cooperation_contrast": Label(
        "rise of the damage ratio with length", "log ratio", figure="cooperation-contrast"
    ),
    "nonadditive_share": Label("damage that does not add", "share"),  # which can exceed the whole
    "spare_heads": Label("spare heads", "count", POSITIVE),
}
MEASURE = Measure("cooperation", _read, _check, _LABELS, report.study_sections, ablates=True)
