"""The measures that a config or `--measures` can name. Each gives a command's tables, and a few numbers."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array

from ...metrics.causal.ablations import each_unit_and_all
from ...metrics.causal.coalitions import check_coalitions
from ...metrics.engine.batching import map_packs
from ...metrics.engine.custom_models import check_model
from ...metrics.engine.packing import Pack, Packing
from ...metrics.engine.passes import captures
from ...metrics.reading.endings import CHOICES, ending_accuracy
from ...metrics.reading.expert_dynamics import coactivation
from ...metrics.reading.head_scores import RepeatScores, random_runs
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.errors import HeadwiseError
from ...models.own_code import Own
from ..analyses.cooperation.measure import Plan, measure_cooperation, ratio_contrasts
from ..analyses.heads.measure import measure_heads
from ..analyses.redundancy.measure import Sweep, length_contrasts, measure_redundancy
from ..analyses.routing.measure import measure_routing
from ..inputs.minimal_pairs import MinimalPairs
from .garden_path import check_garden_paths, read_garden_paths
from .measure import Material, Measure, Reading, own_measure
from .minimal_pairs import NAME as MINIMAL_PAIRS
from .minimal_pairs import minimal_pairs_measure


def _redundancy(model: Decoder, material: Material) -> Reading:
    """Ablates at the head site, whose number of units does not change with the KV ratio."""
    corpus, seed = material.corpus, material.seed
    sweep = Sweep([material.layer], each_unit_and_all(model.config, "head"))
    tables = measure_redundancy(model, corpus, sweep, seed=seed)
    reading = Reading(tables={name: tables[name] for name in ("redundancy", "transitions")})
    contrasts = length_contrasts(tables["effects"], dict(enumerate(corpus.tokens)), corpus.lengths, seed)
    for (_, effect), (contrast, draws) in contrasts.items():
        reading.numbers[f"contrast_{effect}"], reading.draws[f"contrast_{effect}"] = contrast, draws.tolist()
    return reading


def _check_layer(config: ModelConfig, material: Material) -> None:
    config.check_layer(material.layer)


def _cooperation(model: Decoder, material: Material) -> Reading:
    """The numbers are under mean replacement. The tables have zeroing too."""
    corpus, seed = material.corpus, material.seed
    tables = measure_cooperation(model, corpus, Plan([material.layer], ["head"], ["mean", "zero"]), seed=seed)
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


def _check_cooperation(config: ModelConfig, material: Material) -> None:
    config.check_layer(material.layer)
    check_coalitions(config, "head", 1)
    if len(material.corpus.tokens) < 2:
        raise HeadwiseError("the measure cooperation needs two held-out texts; raise data.samples")


def _heads(model: Decoder, material: Material) -> Reading:
    """The numbers are the score of the best head of each kind, the share of sinks, and the mean entropy."""
    sequences = material.sequences[: len(material.corpus.tokens), : model.config.context - 1].tolist()
    heads = measure_heads(model, material.corpus, sequences, seed=material.seed)["heads"]
    best = {f"best_{score}": heads[score].max() for score in (*RepeatScores._fields, "text_induction")}
    overall = {"sink_share": heads.sink.mean(), "attention_entropy": heads.entropy.mean()}
    return Reading(best | overall, {"heads": heads})


def _check_heads(config: ModelConfig, material: Material) -> None:
    random_runs(config, material.seed)  # refuses a context or a vocabulary that is too small


def _routing(model: Decoder, material: Material) -> Reading:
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


def _first_token(model: Decoder, material: Material) -> Reading:
    """The weight that a text's tokens give to BOS, averaged over layers, heads and tokens."""

    def compute(packs: Sequence[Pack]) -> Array:
        by_layer = [each["pattern"][..., 0].mean(1) for each in captures(model, packs, ("pattern",))]
        return jnp.mean(jnp.stack(by_layer), axis=0)

    check_model(model, ("pattern",))
    by_text = map_packs(compute, Packing(material.corpus.tokens, material.corpus.bos), model, None, None)
    return Reading({"first_token_attention": float(np.mean([weights[1:] for _, weights in by_text]))})


def _endings(model: Decoder, material: Material) -> Reading:
    sequences = material.sequences[:, : model.config.context - 1]
    return Reading({"ending_accuracy": ending_accuracy(model, sequences, bos=material.corpus.bos)})


def _check_endings(config: ModelConfig, material: Material) -> None:
    count, length = material.sequences.shape
    if count < CHOICES or min(length, config.context - 1) < 4:
        raise HeadwiseError(f"the measure endings needs {CHOICES} held-out texts of 4 tokens or more")


_ABLATING = ("redundancy", "cooperation")
MEASURES = {
    each.key: each
    for each in (
        Measure("redundancy", _redundancy, _check_layer),
        Measure("cooperation", _cooperation, _check_cooperation),
        Measure("heads", _heads, _check_heads),
        Measure("routing", _routing),
        Measure("first_token", _first_token),
        Measure("garden_path", read_garden_paths, check_garden_paths),
        minimal_pairs_measure(),
        Measure("endings", _endings, _check_endings),
    )
}


def chosen_measures(
    entries: Sequence[str | Own], layer: int, pairs: MinimalPairs | None = None
) -> list[Measure]:
    """Returns the measures for a config's `measures`. Speed is not among them: it is of an architecture.

    `layer` is the one to ablate, and `pairs` are the user's own minimal pairs.
    """
    if pairs is not None and MINIMAL_PAIRS not in entries:
        raise HeadwiseError(f"minimal pairs are given, but {MINIMAL_PAIRS} is not among the measures; add it")
    built_in = MEASURES | {name: MEASURES[name]._replace(key=f"{name}-{layer}") for name in _ABLATING}
    built_in[MINIMAL_PAIRS] = minimal_pairs_measure(pairs)
    return [
        *(measure for name, measure in built_in.items() if name in entries),
        *(own_measure(each) for each in dict.fromkeys(entries) if isinstance(each, Own)),
    ]
