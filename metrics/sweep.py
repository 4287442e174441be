"""The ablation sweep: the effect of every ablation, in every layer asked for, at every length."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from ..models.backend import matmul_precision
from ..models.decoder import Decoder
from ..models.errors import HeadwiseError
from ..models.layout import Layout
from .ablations import CUT_AT, Ablation, Masks, distinct_masks, run_ablated_block
from .engine.batching import Progress, collect, rows_per_call
from .engine.caching import Cache, for_job
from .engine.custom_models import check_model
from .engine.packing import Pack, Packing, Tokens
from .engine.passes import check_texts, embed, read_out, run_block
from .engine.replacements import Replacement
from .engine.vocabulary import compare, summarise

Metric = Callable[[Array, Array, Array], Array]


class _Reducer(NamedTuple):
    # From a pack's intact final state and the unembedding, to a function of a batch of ablated ones.
    start: Callable[[Array, Array, Pack], Callable[[Array], Float[Array, "measure variant slot"]]]
    measures: int
    finite: bool  # whether only broken weights give NaN or infinity


class Effects(NamedTuple):
    """In bits. Index n − 1 of the last axis is length n; what cannot be computed is NaN."""

    kl: Float[np.ndarray, "text layer ablation length"]
    loss: Float[np.ndarray, "text layer ablation length"]
    token_loss: Float[np.ndarray, "text layer ablation length"]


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
    reducer = _Reducer(_divergences, measures=2, finite=True)
    kl, token_loss = _sweep(reducer, model, texts, ablations, layers, bos, replace, seed, cache, progress)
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
    apply = jax.jit(lambda *arrays: _apply(metric, *arrays))

    def start(final: Array, unembedding: Array, _: Pack) -> Callable[[Array], Array]:
        return lambda ablated: apply(final, ablated, unembedding)

    reducer = _Reducer(start, measures=1, finite=False)
    return _sweep(reducer, model, texts, ablations, layers, bos, replace, seed, None, progress)[0]


def _apply(
    metric: Metric, intact: Array, ablated: Array, unembedding: Array
) -> Float[Array, "1 variant slot"]:
    with jax.default_matmul_precision(matmul_precision()):
        values = jax.vmap(metric, (None, 0, None))(intact[0], ablated, unembedding.astype(intact.dtype))
    if values.shape != ablated.shape[:2]:
        raise HeadwiseError(
            f"a metric must return a number for each position, shape {ablated.shape[1:2]}, not "
            f"{values.shape[1:]}"
        )
    return values[None]


def _divergences(final: Array, unembedding: Array, pack: Pack) -> Callable[[Array], Array]:
    intact = summarise(final, unembedding)
    return lambda ablated: compare(intact, ablated, unembedding, pack.tokens, pack.previous)


def _sweep(
    reducer: _Reducer,
    model: Decoder,
    texts: Sequence[Tokens],
    ablations: Sequence[Ablation],
    layers: Sequence[int],
    bos: int | None,
    replace: str,
    seed: int,
    cache: Cache | None,
    progress: Progress | None,
) -> Float[np.ndarray, "measure text layer ablation length"]:
    check_texts(model, texts, bos)
    if not len(layers) or not len(ablations):
        raise HeadwiseError("a sweep needs at least one layer and one ablation")
    for layer in layers:
        model.config.check_layer(layer)
    masks, variant_of = distinct_masks(model.config, ablations)
    check_model(model, CUT_AT)
    cache = for_job(cache, model, texts, "sweep", bos, replace, seed, *masks)
    packing = Packing(texts, bos)
    replacement = Replacement(replace, model, packing, layers, seed)

    shape = (len(texts), len(layers), len(ablations), max(len(text) for text in texts))
    found = np.full((reducer.measures, *shape), np.nan, np.float32)
    # A layer costs the blocks from there on, and the unembedding, which is about five more.
    costs = model.config.layers + 5 - np.array(layers)

    def calls() -> Iterator[tuple[tuple[int, Pack, int], str, Callable[[], list[Array]]]]:
        for index in range(len(packing)):
            sweep = _PackSweep(model, pack := packing[index], layers, masks, replacement, reducer)
            for column, layer in enumerate(layers):
                yield (
                    (index, pack, column),
                    f"{index}-{layer}-{sweep.size}-{pack.checksum}",
                    partial(sweep.ablate, layer),
                )

    for (index, pack, column), parts in collect(calls(), cache):
        part = np.concatenate(parts, axis=1)[:, variant_of]
        if reducer.finite and not np.isfinite(part[..., pack.segments >= 0]).all():
            raise HeadwiseError(
                f"ablating layer {layers[column]} gave NaN or infinity; check the model's weights"
            )
        for text, slots in pack.slots.items():
            own = slots[bos is not None :]
            found[:, text, column, :, : len(own)] = part[:, :, own]
        if progress is not None:
            progress((index + costs[: column + 1].sum() / costs.sum()) / len(packing))

    found[..., replacement.reach :] = np.nan
    return found


class _PackSweep:
    """Runs the intact model once, when first needed, and restarts a batch of variants at each layer."""

    def __init__(
        self,
        model: Decoder,
        pack: Pack,
        layers: Sequence[int],
        masks: Masks,
        replacement: Replacement,
        reducer: _Reducer,
    ) -> None:
        self._model, self._pack, self._layers = model, pack, layers
        self._masks, self._replacement, self._reducer = masks, replacement, reducer
        self.size = rows_per_call(model, len(masks.heads), len(pack.tokens))

    @cached_property
    def _intact(self) -> tuple[dict[int, Array], Layout, Callable, Callable]:
        model, inputs = self._model, {}
        x, layout = embed(model, [self._pack])
        for layer, block in enumerate(model.blocks):
            if layer in self._layers:
                inputs[layer] = x
            x, _ = run_block(block, x, layout)
        return (
            inputs,
            layout,
            self._reducer.start(read_out(model.readout, x), model.unembedding, self._pack),
            self._replacement.for_pack(self._pack),
        )

    def ablate(self, layer: int) -> list[Float[Array, "measure variant slot"]]:
        """Reads nothing back from the devices."""
        model, count = self._model, len(self._masks.heads)
        inputs, layout, reduce, stand_in = self._intact
        parts = []
        for start in range(0, count, self.size):
            # The last call repeats a variant if it is short, so that it has the same shape.
            batch = self._masks.take(np.minimum(np.arange(start, start + self.size), count - 1))
            x = run_ablated_block(model.blocks[layer], inputs[layer], layout, batch, stand_in(layer))
            for later in range(layer + 1, model.config.layers):
                x, _ = run_block(model.blocks[later], x, layout)
            parts.append(reduce(read_out(model.readout, x)))
        return parts
