"""The curvature of a model's representations, on planes through the last token's embedding.

Earlier tokens do not depend on the last, so they run once, without derivatives. A jet of the last
token then goes from layer to layer, which needs one compilation and one layer's memory.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.devices.backend import Kernels
from ...models.devices.placement import split_batch
from ...models.ends import Embedding
from ...models.errors import HeadwiseError
from ...models.layout import Layout
from ...models.stream import residual_of
from ..engine.batching import Progress, batches, collect, padded, require_finite, rows_per_call
from ..engine.caching import Cache, for_job
from ..engine.custom_models import check_cached_steps, check_model
from ..engine.packing import Tokens, canonical_order, split_by_length
from ..engine.passes import check_texts, run_layers
from ..engine.stage import KEYS_AND_VALUES, Stage, Tails, run_block
from .curvature import Jet, jet_curvature, jet_proxy, push_jet, random_planes

SITES = ("attention_output", "residual_post")
STREAMS = 9  # that each plane adds to the last token
_SHORTEST_BAND = 64
_COMPILATION_COST = 10_000  # of one more shape, in units of one token's arithmetic


class Slices(NamedTuple):
    """By text, plane, layer and site. The curvature is NaN at a singular point."""

    curvature: Float[np.ndarray, "text plane layer site"]
    scale_free: Float[np.ndarray, "text plane layer site"]  # times the site's variance over all tokens
    proxy: Float[np.ndarray, "text plane layer site"]


@jax.jit
def _start(
    embedding: Embedding, tokens: Array, layout: Layout, planes: Float[Array, "text plane 2 embedding"]
) -> tuple[Array, Jet]:
    x = split_batch(residual_of(embedding(tokens, layout)))
    first = planes.astype(x.dtype) if embedding.project is None else embedding.project(planes.astype(x.dtype))
    return x, jax.vmap(Jet.of_plane)(jnp.moveaxis(first, 0, 2))


@jax.jit
def _advance(
    block: Stage,
    x: Float[Array, "text slot width"],
    layout: Layout,
    earlier: dict[str, Array],
    counted: Array,
    jets: Jet,
) -> tuple[Jet, Array]:
    """`jets` are [plane, derivative, text, width].

    Also gives, for each text and site, its mean and variance over the `counted` slots, and the measures.
    """
    whole = jnp.stack([earlier[site] for site in SITES], axis=1)
    last = Tails({site: earlier[site][:, :-1] for site in KEYS_AND_VALUES})

    def sites(token: Float[Array, "text width"]) -> Float[Array, "text site width"]:
        seen = run_block(block, token[:, None], layout, SITES, Kernels(), tails=last)[1]
        return jnp.concatenate([seen[site] for site in SITES], axis=1)

    def measure(value: Array, first: Array, second: Array) -> Array:
        return jnp.stack([jet_curvature(Jet(first, second), value), jet_proxy(Jet(first, second))])

    jets = jax.vmap(lambda jet: push_jet(sites, x[:, -1], jet))(jets)
    by_text = (each.transpose(2, 3, 0, 1, 4) for each in jets)
    measures = jnp.vectorize(measure, signature="(w),(a,w),(b,w)->(m)")(whole[:, :, -1:], *by_text)
    weights = (counted / counted.sum(1, keepdims=True))[:, None, :, None]
    mean = (weights * whole).sum(2)
    variance = (weights * jnp.square(whole - mean[:, :, None])).sum((2, 3))
    values = jnp.concatenate([mean, variance[..., None], measures.reshape(*measures.shape[:2], -1)], axis=-1)
    return Jet(*(each[..., -1, :] for each in jets)), values


def check_curvature(config: ModelConfig, last_layer: int) -> None:
    """Refuses a model in which more than the residual stream and a layer's own keys reach the last token."""
    layers = config.each_layer[: last_layer + 1]
    obstacles = {
        **{f"a layer of {own.mixer}": own.mixer != "attention" for own in layers},
        "Canon layers": config.canon,
        "keys that are shared between layers": any(own.sharing.is_read for own in layers),
        "an embedding for each layer": config.layer_embedding,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise HeadwiseError(
            f"curvature follows the last token through plain attention, and this model has {obstacle}"
        )


def slice_curvature(
    model: Decoder,
    texts: Sequence[Tokens],
    *,
    bos: int | None,
    planes: int = 4,
    layers: Sequence[int] | None = None,
    seed: int = 0,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Slices:
    """At `attention_output` and `residual_post`. Each text has its own planes, the same in every layer."""
    config = model.config
    check_texts(model, texts, bos)
    layers = list(range(config.layers) if layers is None else layers)
    if not layers or planes < 1:
        raise HeadwiseError("curvature needs at least one layer and one plane")
    for layer in layers:
        config.check_layer(layer)
    check_curvature(config, max(layers))
    if not check_model(model, (*KEYS_AND_VALUES, *SITES)).tails:
        check_cached_steps(model, max(map(len, texts)) + 1)
    cache = for_job(cache, model, texts, "curvature", bos, planes, layers, seed)
    order, front = np.array(canonical_order(texts)), [bos] * (bos is not None)
    bands = split_by_length(
        {place: len(texts[text]) for place, text in enumerate(order)},
        lambda band: len(band) * max(band.values()) + _COMPILATION_COST,
        shortest_limit=_SHORTEST_BAND,
    )

    def calls() -> Iterator[tuple[list[int], str, Callable[[], list[Array]]]]:
        for band in bands:
            slots = max(band.values()) + len(front)
            size = rows_per_call(model, len(band), slots + STREAMS * planes)
            for start, places in zip(count(0, size), batches(list(band), size)):
                yield places, f"{start}-{size}-{slots}", partial(compute, padded(places, size), slots)

    def compute(places: list[int], slots: int) -> list[Array]:
        rows = [[*front, *texts[order[place]]] for place in places]
        tokens = np.stack([np.pad(row, (slots - len(row), 0)) for row in rows]).astype(np.int32)
        layout = Layout.from_mask(jnp.asarray([np.arange(slots) >= slots - len(row) for row in rows]))
        directions = [
            random_planes(model.unembedding.shape[1], planes, seed=seed * 2**32 + int(place))
            for place in places
        ]
        x, jets = _start(model.embedding, tokens, layout, np.stack(directions))
        counted = np.array([np.arange(slots) >= slots - len(row) + len(front) for row in rows], np.float32)

        def step(_: int, block: Stage, x: Array) -> tuple[Array, Array]:
            nonlocal jets
            after, earlier = run_block(block, x, layout, (*KEYS_AND_VALUES, *SITES))
            jets, values = _advance(block, x, layout, earlier, counted, jets)
            return after, values

        by_layer = [values for *_, values in run_layers(model, x, step, 0, max(layers) + 1)]
        return [by_layer[layer] for layer in layers]

    measures = np.empty((len(texts), len(layers), len(SITES), 2 * planes))
    total, squares = np.zeros((len(layers), len(SITES), config.width)), np.zeros((len(layers), len(SITES)))
    shares = np.array([len(texts[text]) for text in order]) / sum(map(len, texts))
    done = 0
    for places, by_layer in collect(calls(), cache):
        part = by_layer.swapaxes(0, 1)
        means, variances, of_planes = np.split(
            part[: len(places)].astype(np.float64), [config.width, config.width + 1], axis=-1
        )
        require_finite(means)
        measures[order[places]] = of_planes
        total += np.tensordot(shares[places], means, 1)
        squares += np.tensordot(shares[places], variances[..., 0] + np.square(means).sum(-1), 1)
        done += len(places)
        if progress is not None:
            progress(done / len(texts))

    variance = squares - np.square(total).sum(-1)
    curvature, proxy = measures.reshape(*measures.shape[:3], planes, 2).transpose(4, 0, 3, 1, 2)
    return Slices(curvature, curvature * np.where(variance > 1e-10 * squares, variance, np.nan), proxy)
