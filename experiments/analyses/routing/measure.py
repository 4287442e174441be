"""The routing measure: records the experts that tokens choose, and turns them into tidy tables."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from ....metrics.reading.choices import chosen_experts, require_experts
from ....metrics.statistics.intervals import mean_with_interval
from ....metrics.statistics.prefixes import Prefixes, all_distinct, count_distinct, shared_prefixes
from ....metrics.statistics.routing import (
    Routing,
    coactivation,
    routing_measures,
    routing_transition,
    shuffled_routing,
    uniform_routing,
)
from ....models.config import Experts
from ....models.decoder import Decoder
from ...runs.stages import Measured, run_metric
from ..corpus import Corpus
from ..measure import POSITIVE, SHARE, Label, Material, Measure, Reading
from ..redundancy.measure import transitions_table
from . import report


def measure_routing(model: Measured, corpus: Corpus, *, seed: int) -> dict[str, pd.DataFrame]:
    """Returns the tables `routing`, `summary`, `transitions`, `load` and `choices`."""
    experts, layers, lengths = require_experts(model.config), model.config.sparse_layers, corpus.lengths
    choices = run_metric(model, "routing", chosen_experts, corpus.tokens, bos=corpus.bos)
    by_layer = dict(zip(layers, choices[corpus.order].swapaxes(0, 1), strict=True))
    prefixes = shared_prefixes(corpus.in_order(), range(1, choices.shape[2] + 1))
    verdicts = [
        {"layer": layer, "measure": "active_top1"}
        | asdict(routing_transition(chosen, experts.count, lengths, prefixes=prefixes, seed=seed))
        for layer, chosen in by_layer.items()
    ]
    return {
        "routing": _routing_table(routing_measures(choices, experts.count), layers, lengths),
        "summary": _summary_table(by_layer, prefixes, experts, lengths, seed),
        "transitions": transitions_table(verdicts),
        "load": _load_table(by_layer, prefixes, experts.count),
        "choices": _choices_table(choices, layers, corpus),
    }


def _routing_table(measures: Routing, layers: Sequence[int], lengths: list[int]) -> pd.DataFrame:
    asked = np.array(lengths)
    text, layer, length = np.nonzero(~np.isnan(measures.entropy[..., asked - 1]))
    keys = {"text": text, "layer": np.array(layers)[layer], "length": asked[length]}
    values = {name: each[text, layer, asked[length] - 1] for name, each in measures._asdict().items()}
    return pd.DataFrame(keys | values).astype({"active_top1": int, "active_topk": int})


def _summary_table(
    by_layer: dict[int, np.ndarray], prefixes: Prefixes, experts: Experts, lengths: list[int], seed: int
) -> pd.DataFrame:
    at = np.array(lengths) - 1
    uniform = uniform_routing(lengths[-1], experts.count, experts.top_k)
    parts = []
    for layer, choices in by_layer.items():
        measures = routing_measures(choices, experts.count)
        shuffled = shuffled_routing(choices, experts.count, prefixes=prefixes, seed=seed)
        distinct = count_distinct(prefixes[:, at], among=choices[:, at, 0] >= 0)
        for name, values, by_chance, by_shuffle in zip(
            Routing._fields, measures, uniform, shuffled, strict=True
        ):
            texts, mean, low, high = mean_with_interval(values[:, at], seed, prefixes[:, at])
            columns = {"layer": layer, "measure": name, "length": lengths, "texts": texts, "mean": mean}
            nulls = {"uniform": by_chance[at], "shuffled": by_shuffle[at]}
            interval = {"ci_low": low, "ci_high": high}
            parts.append(pd.DataFrame(columns | interval | nulls | {"distinct_prefixes": distinct}))
    return pd.concat(parts, ignore_index=True)


def _load_table(by_layer: dict[int, np.ndarray], prefixes: Prefixes, count: int) -> pd.DataFrame:
    is_first_with_prefix = prefixes == all_distinct(*prefixes.shape)

    def shares(choices: np.ndarray) -> np.ndarray:
        choices = choices[is_first_with_prefix]
        return np.bincount(choices[choices >= 0], minlength=count) / (choices >= 0).sum()

    parts = []
    for layer, chosen in by_layer.items():
        columns = {"share_top1": shares(chosen[..., 0]), "share_topk": shares(chosen)}
        parts.append(pd.DataFrame({"layer": layer, "expert": range(count)} | columns))
    return pd.concat(parts, ignore_index=True)


def _choices_table(choices: np.ndarray, layers: Sequence[int], corpus: Corpus) -> pd.DataFrame:
    tokens, (text, layer, position) = corpus.tokens, np.nonzero(choices[..., 0] >= 0)
    spelling = {token: corpus.tokenizer.decode([token]) for token in set().union(*tokens)}
    spelled = [spelling[tokens[each][at]] for each, at in zip(text.tolist(), position.tolist(), strict=True)]
    keys = {"text": text, "layer": np.array(layers)[layer], "position": position, "token": spelled}
    ranks = {f"expert_{rank + 1}": chosen for rank, chosen in enumerate(choices[text, layer, position].T)}
    return pd.DataFrame(keys | ranks)


def _read(model: Decoder, material: Material) -> Reading:
    experts = model.config.experts
    if experts is None or not model.config.sparse_layers:
        return Reading()
    tables = measure_routing(model, material.corpus, seed=material.seed)
    active = tables["summary"].query("measure == 'active_top1' and length == length.max()")
    numbers = {
        "active_top1": active["mean"].mean(),
        "active_over_shuffled": (active["mean"] / active.shuffled).mean(),
    }
    reading = Reading(numbers, {"routing": tables["summary"], "routing_transitions": tables["transitions"]})
    if experts.top_k > 1:
        reading.tables["coactivation"] = pairs = _coactivation_table(tables["choices"], experts.count)
        numbers["coactivation"] = pairs.groupby(["layer", "expert"]).share.max().mean()
    return reading


def _coactivation_table(choices: pd.DataFrame, count: int) -> pd.DataFrame:
    expert, other = np.nonzero(~np.eye(count, dtype=bool))
    parts = []
    for layer, rows in choices.groupby("layer"):
        shares = coactivation(rows.filter(like="expert_").to_numpy(), count)[expert, other]
        parts.append(pd.DataFrame({"layer": layer, "expert": expert, "other": other, "share": shares}))
    return pd.concat(parts, ignore_index=True)


_LABELS = {
    "active_top1": Label("first-choice experts in a text", "count", POSITIVE),
    "active_over_shuffled": Label("experts in a text, over shuffled tokens'", "ratio", POSITIVE),
    "coactivation": Label("strongest co-activation", "share", SHARE),
    # These two are from `track` alone, since they set a checkpoint against the last one.
    "saturation_top1": Label("router saturation, first choices", "share", SHARE),
    "saturation_topk": Label("router saturation, all choices", "share", SHARE),
}
MEASURE = Measure("routing", _read, labels=_LABELS, sections=report.study_sections)
