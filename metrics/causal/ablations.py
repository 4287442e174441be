"""The ablation sweep: the effect of removing each unit, in every layer asked for, at every length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.devices.backend import matmul_precision
from ...models.devices.placement import fetch
from ...models.errors import HeadwiseError
from ...models.sites import layer_sites, site_kind, unit_shape
from ..engine.batching import Progress
from ..engine.caching import Cache, for_job
from ..engine.interventions import Indices, Intervention, site_layers
from ..engine.packing import Pack, Packing, Tokens, stacked
from ..engine.passes import check_texts
from ..engine.planning import Reduce, Reducer
from ..engine.replacements import Setting, check_replacement
from ..engine.sweep import run_joint_sweep
from ..engine.variants import Variants
from ..engine.vocabulary import Divergence, summarise
from ..statistics.prefixes import alike_exactly
from .additive import predicted_effects

# What can be ablated, and the decoder's site at which it is cut.
CUT_AT = {
    "head": "head_output",
    "kv-group": "head_output",
    "channels": "attention_output",
    "ffn": "ffn_hidden",
    "expert": "expert_output",
}
SITES = tuple(CUT_AT)
ATTENTION_SITES = ("head", "kv-group", "channels")
BIAS = "bias"  # a control: the output projection's bias alone, which is always zeroed

Metric = Callable[[Array, Array, Array], Array]


class Ablation(NamedTuple):
    site: str
    unit: int | Literal["all"] = "all"


class Effects(NamedTuple):
    """In bits. Index n − 1 of the last axis is length n; what cannot be computed is NaN."""

    kl: Float[np.ndarray, "text layer ablation length"]
    loss: Float[np.ndarray, "text layer ablation length"]
    token_loss: Float[np.ndarray, "text layer ablation length"]


def unit_count(config: ModelConfig, site: str) -> int:
    """Channels and FFN neurons are cut in as many blocks as there are heads."""
    if site not in SITES:
        raise HeadwiseError(f"unknown ablation site {site!r}; choose from {', '.join(SITES)}")
    if site == "expert":
        if config.experts is None:
            raise HeadwiseError("this model has no experts to ablate; its FFN is the site ffn")
        return config.experts.count
    return {"kv-group": config.kv_heads, "ffn": min(config.heads, config.ffn_width)}.get(site, config.heads)


def each_unit_and_all(config: ModelConfig, site: str) -> list[Ablation]:
    """Each unit of a site alone, then all of them at once."""
    return [*(Ablation(site, unit) for unit in range(unit_count(config, site))), Ablation(site)]


def check_ablations(config: ModelConfig, sites: Sequence[str], layers: Sequence[int], replace: str) -> None:
    """Refuses layers that the model lacks, sites that those layers lack, and a replacement that cannot be."""
    check_replacement(replace)
    for layer in layers:
        if (lacking := "ffn" if config.layer(layer).experts else "expert") in sites:
            having = ",".join(map(str, site_layers(config).get(CUT_AT[lacking], [])))
            reason = "has experts in place of an FFN" if lacking == "ffn" else "has no experts"
            advice = f"the site {lacking} is in layers {having}" if having else "use the site expert"
            raise HeadwiseError(f"layer {layer} {reason}; {advice}")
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
) -> Effects:
    """Applies each ablation to each layer in turn, at every position.

    `texts` are token ids of any lengths, without BOS. `bos` is the id to put in front, or None.
    `replace` is `zero`, `mean` or `resample`, which draws on `seed`.
    """
    reducer = divergences(model)
    return _effects(
        _sweep(reducer, model, texts, ablations, layers, bos, replace, seed, cache, progress), bos
    )


def sweep_with_predictions(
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
) -> Effects:
    """As `ablation_sweep`. After the ablations comes, for each site, the additive prediction of its units."""
    arguments = (model, texts, ablations, layers, bos, replace, seed, cache, progress)
    return _effects(_sweep(divergences(model), *arguments, predicts=True), bos)


def divergences(model: Decoder) -> Reducer:
    """Gives the KL after each token, and the rise in that token's own surprisal."""

    def start(final: Array, packs: Sequence[Pack], _: np.ndarray) -> Reduce:
        targets = jax.device_put((stacked(packs, "tokens"), stacked(packs, "previous")))
        return Divergence(summarise(final, model.unembed), model.unembed, *targets)

    return Reducer(start, measures=2, finite=True)


def _effects(measured: Float[np.ndarray, "2 text layer ablation length"], bos: int | None) -> Effects:
    kl, token_loss = measured
    first = int(bos is None)  # without BOS, nothing predicts the first token
    token_loss[..., :first] = np.nan
    loss = np.full_like(kl, np.nan)
    loss[..., first:] = np.cumsum(token_loss[..., first:], axis=-1) / np.arange(1, kl.shape[-1] - first + 1)
    return Effects(kl, loss, token_loss)


def sweep_metric(
    metric: Metric,
    model: Decoder,
    texts: Sequence[Tokens],
    ablations: Sequence[Ablation],
    *,
    layers: Sequence[int],
    bos: int | None,
    replace: str = "zero",
    seed: int = 0,
    progress: Progress | None = None,
) -> Float[np.ndarray, "text layer ablation length"]:
    """As `ablation_sweep`, for `metric(intact, ablated, unembedding)`, which is compiled.

    Its first two arguments are the site `final`, [position, embedding]. It returns a number for each
    position, and must treat each on its own, because texts are packed end to end.
    """

    # Compiled anew for each sweep: the values that `metric` closes over may have changed since the last.
    @jax.jit
    def reduce(unembedding: Array, intact: Array, final: Array, _: None) -> Array:
        ablated = final.reshape(len(intact), -1, *intact.shape[1:])
        if model.config.logit_cap:
            _refuse_unembedding(metric, intact[0], unembedding)
        with jax.default_matmul_precision(matmul_precision()):
            over_variants = jax.vmap(metric, (None, 0, None))
            values = jax.vmap(over_variants, (0, 0, None))(intact, ablated, unembedding.astype(intact.dtype))
        if values.shape != ablated.shape[:3]:
            raise HeadwiseError(
                f"a metric must return a number for each position, shape {ablated.shape[2:3]}, not "
                f"{values.shape[2:]}"
            )
        return values[:, None]

    reducer = Reducer(lambda final, *_: partial(reduce, model.unembedding, final), measures=1, finite=False)
    return _sweep(reducer, model, texts, ablations, layers, bos, replace, seed, None, progress)[0]


def _refuse_unembedding(metric: Metric, final: Array, unembedding: Array) -> None:
    program = jax.make_jaxpr(metric)(final, final, unembedding.astype(final.dtype)).jaxpr
    if any(each is program.invars[2] for step in program.eqns for each in step.invars):
        raise HeadwiseError(
            "this model caps its logits, so the unembedding alone does not give them; use "
            "intervention_sweep, whose metric gets the logits"
        )


class _Cut(NamedTuple):
    site: str  # of the decoder
    units: tuple[int, ...]


def _cut(config: ModelConfig, ablation: Ablation) -> _Cut:
    """The units that an ablation removes. In MHA, a KV group and a head give the same."""
    site, unit = ablation
    if (site, unit) == (BIAS, "all"):
        return _Cut(BIAS, ())
    count = unit_count(config, site)
    if unit != "all" and unit not in range(count):
        raise HeadwiseError(f"site {site} has units 0-{count - 1} and 'all', not {unit!r}")
    units = np.arange(unit_shape(config, CUT_AT[site])[0])
    return _Cut(
        CUT_AT[site], tuple((units if unit == "all" else np.array_split(units, count)[unit]).tolist())
    )


def _stored_order(cut: _Cut) -> tuple:
    """The order of the variants in a run folder's parts: that of their masks, as binary numbers."""
    sites = (BIAS, "attention_output", "head_output", "ffn_hidden", "expert_output")
    return sites.index(cut.site), [-unit for unit in cut.units]


def _interventions(model: Decoder, cut: _Cut, layer: int, replace: str) -> list[Intervention]:
    site, units = cut
    if site == BIAS:
        bias = model.blocks[layer].attention.output.bias
        value = 0 if bias is None else -fetch(bias[...]).astype(np.float32)
        return [Intervention("attention_output", layers=layer, value=value, add=True)]
    return _in_each_sub_block(model.config, site, units, layer, replace)


def _in_each_sub_block(
    config: ModelConfig, site: str, units: Indices, layer: int, replace: str | ArrayLike
) -> list[Intervention]:
    """An hourglass has an FFN's site once in each sub-block."""
    sites = [each for each in layer_sites(config, layer) if site_kind(each) == site]
    return [Intervention(each, layers=layer, units=units, value=replace) for each in sites]


def removal(
    config: ModelConfig,
    site: str,
    removed: Bool[np.ndarray, "*text unit"],
    layer: int,
    replace: str | ArrayLike,
) -> list[Intervention]:
    """The interventions that ablate the `removed` units of a site, which may differ from text to text."""
    runs = np.array_split(np.arange(unit_shape(config, CUT_AT[site])[0]), unit_count(config, site))
    mask = np.repeat(removed, list(map(len, runs)), axis=-1)
    return _in_each_sub_block(
        config, CUT_AT[site], mask if mask.ndim > 1 else np.flatnonzero(mask), layer, replace
    )


def _sweep(
    reducer: Reducer,
    model: Decoder,
    texts: Sequence[Tokens],
    ablations: Sequence[Ablation],
    layers: Sequence[int],
    bos: int | None,
    replace: str,
    seed: int,
    cache: Cache | None,
    progress: Progress | None,
    *,
    predicts: bool = False,
) -> Float[np.ndarray, "measure text layer ablation length"]:
    check_texts(model, texts, bos)
    if not len(layers) or not len(ablations):
        raise HeadwiseError("a sweep needs at least one layer and one ablation")
    asked = [_cut(model.config, ablation) for ablation in ablations]
    cuts = sorted(set(asked), key=_stored_order)
    check_ablations(model.config, [site for site, _ in ablations], layers, replace)
    distinct_layers = list(dict.fromkeys(layers))
    variants = Variants(
        [_interventions(model, cut, layer, replace) for layer in distinct_layers for cut in cuts],
        Setting(model, Packing(texts, bos), bos, seed),
    )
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
    cache = for_job(cache, model, texts, "sweep", bos, replace, seed, repr(cuts), *singles.values())
    results, predicted = run_joint_sweep(variants, reducer, joints, cache=cache, progress=progress)
    shape = (*results.shape[:2], len(distinct_layers), -1, results.shape[-1])
    by_layer = results.reshape(shape)
    if joints:
        by_layer = np.concatenate(
            [by_layer, np.stack(predicted, axis=2).swapaxes(0, 1).reshape(shape)], axis=3
        )
        cut_places += range(len(cuts), len(cuts) + len(singles))
    effects = by_layer[:, :, np.c_[layer_places], cut_places, int(bos is not None) :]
    return alike_exactly(effects.swapaxes(0, 1), texts, only_copies=replace == "resample").swapaxes(0, 1)
