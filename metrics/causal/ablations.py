"""The ablation sweep: the effect of removing each unit, in every layer asked for, at every length."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from ...models.config import ModelConfig
from ...models.custom import departure
from ...models.decoder import Decoder
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError, parse_choice
from ...models.sites import layer_sites, site_kind
from ...models.standing import standing_edits
from ..engine.batching import Progress
from ..engine.caching import Cache, for_job
from ..engine.interventions import Intervention
from ..engine.packing import Pack, Tokens, stacked
from ..engine.planning import Reducer, Sweep
from ..engine.replacements import REPLACEMENTS, Setting
from ..engine.scores import Scorer
from ..engine.sweep import run_sweep
from ..engine.units import UNITS
from ..engine.variants import Variants
from ..statistics.prefixes import alike_exactly
from .additive import predicted_effects

SITES = ("head", "kv-group", "channels", "ffn", "expert")
ATTENTION_SITES = ("head", "kv-group", "channels")
BIAS = "bias"  # a control: the output projection's bias alone, which is always zeroed


class Ablation(NamedTuple):
    site: str
    unit: int | Literal["all"] = "all"


class Effects(NamedTuple):
    """In bits. Index n − 1 of the last axis is length n; what cannot be computed is NaN."""

    kl: Float[np.ndarray, "text layer ablation length"]
    loss: Float[np.ndarray, "text layer ablation length"]
    token_loss: Float[np.ndarray, "text layer ablation length"]


def unit_count(config: ModelConfig, site: str, layers: Sequence[int] = ()) -> int:
    """In each of `layers`, or of all that have the site. Channels and neurons have a block for each head."""
    parse_choice(site, "ablation site", SITES)
    if site == "expert" and not config.sparse_layers:
        raise HeadwiseError("this model has no experts to ablate; its FFN is the site ffn")
    layers = list(layers) or UNITS[site].layers_in(config) or [0]
    check_ablations(config, [site], layers, "zero")
    return UNITS[site].count_in(config, layers)


def each_unit_and_all(config: ModelConfig, site: str, layers: Sequence[int] = ()) -> list[Ablation]:
    """Each unit of a site alone, then all of them at once. Name `layers` if they differ in their units."""
    return [*(Ablation(site, unit) for unit in range(unit_count(config, site, layers))), Ablation(site)]


def check_ablations(config: ModelConfig, sites: Sequence[str], layers: Sequence[int], replace: str) -> None:
    """Refuses layers that the model lacks, sites that those layers lack, and a replacement that cannot be."""
    parse_choice(replace, "replacement", REPLACEMENTS)
    for layer in layers:
        config.check_layer(layer)
        for site in (each for each in SITES if each in sites and not UNITS[each].is_in(config, layer)):
            having = UNITS[site].layers_in(config)
            reason = "has experts in place of an FFN" if site == "ffn" else f"has no {UNITS[site].unit}s"
            advice = f"the site {site} is in layers {','.join(map(str, having))}"
            instead = "use the site head" if site == "kv-group" else "use the site expert"
            raise HeadwiseError(f"layer {layer} {reason}; {advice if having else instead}")
    if replace == "resample" and "expert" in sites:
        raise HeadwiseError(
            "experts cannot be resampled, since another text is routed to others; use zero or mean"
        )


def ablation_sweep(
    model: Decoder,
    texts: Sequence[Tokens],
    ablations: Sequence[Ablation],
    *,
    layers: Sequence[int],
    bos: int | None,
    replace: str = "zero",
    seed: int = 0,
    cache: Cache | None = None,
    progress: Progress | None = None,
    predicts: bool = False,
) -> Effects:
    """Applies each ablation to each layer in turn, at every position.

    `texts` are token ids of any lengths, without BOS. `bos` is the id to put in front, or None.
    `replace` is `zero`, `mean` or `resample`, which draws on `seed`. If it `predicts`, then after the
    ablations comes, for each site, the additive prediction of its units.
    """
    setting, config = Setting(model, texts, bos, seed), model.config
    if not len(layers) or not len(ablations):
        raise HeadwiseError("a sweep needs at least one layer and one ablation")
    distinct_layers = list(dict.fromkeys(layers))
    same = _same_cuts(model, ablations, replace)
    asked = [
        tuple(_cut(config, *same.get(each, each), layer) for layer in distinct_layers)
        for each in map(Ablation._make, ablations)
    ]
    check_ablations(config, [site for site, _ in ablations], layers, replace)
    cuts = list(dict.fromkeys(asked))
    variants = [
        _interventions(model, *cut[at], layer, replace)
        for at, layer in enumerate(distinct_layers)
        for cut in cuts
    ]
    layer_places, cut_places = list(map(distinct_layers.index, layers)), list(map(cuts.index, asked))
    singles: dict[str, list[int]] = {}
    for (site, unit), place in zip(ablations, cut_places, strict=True):
        if predicts and unit != "all":
            singles.setdefault(site, []).append(place)
    joints = [
        predicted_effects([column * len(cuts) + place for place in places])
        for column in range(len(distinct_layers))
        for places in singles.values()
    ]
    settings = (bos, replace, seed, repr(ablations), cut_places, predicts)
    sweep = Sweep(Variants(variants, setting), divergences(model), joints=joints)
    results, predicted = run_sweep(sweep, for_job(cache, model, texts, "sweep", *settings), progress)
    shape = (*results.shape[:2], len(distinct_layers), -1, results.shape[-1])
    results = results.reshape(shape)
    if joints:
        results = np.concatenate([results, np.stack(predicted, axis=2).swapaxes(0, 1).reshape(shape)], axis=3)
        cut_places += range(len(cuts), len(cuts) + len(singles))
    effects = results[:, :, np.c_[layer_places], cut_places, int(bos is not None) :].swapaxes(0, 1)
    return _effects(alike_exactly(effects, texts, only_copies=replace == "resample").swapaxes(0, 1), bos)


def divergences(model: Decoder) -> Reducer:
    """Gives the KL after each token, and the rise in that token's own surprisal."""

    def start(final: Array, packs: Sequence[Pack], _: np.ndarray) -> Scorer:
        return Scorer.of(
            "kl", model.unembed, final, stacked(packs, "tokens"), None, stacked(packs, "previous")
        )

    return Reducer(start, measures=2, finite=True)


def _effects(measured: Float[np.ndarray, "2 text layer ablation length"], bos: int | None) -> Effects:
    kl, token_loss = measured
    first = int(bos is None)  # without BOS, nothing predicts the first token
    token_loss[..., :first] = np.nan
    loss = np.full_like(kl, np.nan)
    loss[..., first:] = np.cumsum(token_loss[..., first:], axis=-1) / np.arange(1, kl.shape[-1] - first + 1)
    return Effects(kl, loss, token_loss)


def _same_cuts(model: Decoder, ablations: Sequence[Ablation], replace: str) -> dict[Ablation, Ablation]:
    """Only a linear map lies between all heads and all channels, so one run can serve both."""
    heads, channels = Ablation("head"), Ablation("channels")
    if heads not in ablations or channels not in ablations or departure(model) or any(standing_edits(model)):
        return {}
    has_bias = any(block.attention.output.bias is not None for block in model.blocks)
    return {channels: heads} if replace == "mean" or (replace == "zero" and not has_bias) else {}


def _cut(config: ModelConfig, site: str, unit: int | str, layer: int) -> tuple[str, tuple[int, ...]]:
    """The decoder's site and units that an ablation removes. In MHA, a KV group and a head give the same."""
    if (site, unit) == (BIAS, "all"):
        return BIAS, ()
    count = unit_count(config, site, [layer])
    if unit != "all" and unit not in range(count):
        raise HeadwiseError(f"site {site} has units 0-{count - 1} and 'all', not {unit!r}")
    members = UNITS[site].members(config, layer, np.array([unit in ("all", at) for at in range(count)]))
    return UNITS[site].site, tuple(np.flatnonzero(members).tolist())


def _interventions(model: Decoder, site: str, units: Any, layer: int, replace: Any) -> list[Intervention]:
    """At a site of the decoder. An hourglass has an FFN's site once in each sub-block."""
    if site == BIAS:
        bias = model.blocks[layer].attention.output.bias
        value = 0 if bias is None else -fetch(bias[...]).astype(np.float32)
        return [Intervention("attention_output", layers=layer, value=value, add=True)]
    sites = [each for each in layer_sites(model.config, layer) if site_kind(each) == site]
    return [Intervention(each, layers=layer, units=units, value=replace) for each in sites]


def removal(
    model: Decoder, site: str, removed: Bool[np.ndarray, "*text unit"], layer: int, replace: str | ArrayLike
) -> list[Intervention]:
    """The interventions that ablate the `removed` units of a site, which may differ from text to text."""
    mask = UNITS[site].members(model.config, layer, removed)
    return _interventions(
        model, UNITS[site].site, mask if mask.ndim > 1 else np.flatnonzero(mask), layer, replace
    )
