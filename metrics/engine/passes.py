"""The forward pass as one compiled call a layer.

Layers of the same kind share a compilation, a pass can start at any layer, and only one layer's
weights are ever widened to float32 at a time.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ...models.backend import fused_kernels
from ...models.block import Block
from ...models.decoder import Decoder, check_length, check_tokens
from ...models.ends import Embedding, Readout
from ...models.errors import HeadwiseError
from ...models.layout import Layout
from ...models.placement import split_batch
from .packing import Pack, Tokens


def check_texts(model: Decoder, texts: Sequence[Tokens], bos: int | None) -> None:
    if len(texts) == 0:
        raise HeadwiseError("there are no texts")
    for text in texts:
        if check_tokens(text, model.config).ndim != 1:
            raise HeadwiseError("texts must be a list of lists of token ids")
        check_length(len(text) + (bos is not None), model.config)
    if bos is not None:
        check_tokens([bos], model.config)


@jax.jit
def _embed(embedding: Embedding, tokens: Int[Array, "batch slot"], layout: Layout) -> Array:
    return split_batch(embedding(tokens, layout))


def embed(model: Decoder, packs: Sequence[Pack]) -> tuple[Float[Array, "batch slot width"], Layout]:
    tokens, positions, segments = (
        jax.device_put(np.stack([getattr(pack, field) for pack in packs]))
        for field in ("tokens", "positions", "segments")
    )
    layout = Layout(positions, segments)
    return _embed(model.embedding, tokens, layout), layout


@partial(jax.jit, static_argnames="capture")
def run_block(
    block: Block, x: Float[Array, "batch slot width"], layout: Layout, capture: tuple[str, ...] = ()
) -> tuple[Float[Array, "batch slot width"], dict[str, Array]]:
    captured = {}

    def tap(site: str, value: Array) -> Array:
        if site in capture:
            captured[site] = value
        return value

    with fused_kernels():
        return split_batch(block(x, layout, tap)), captured


def captures(model: Decoder, packs: Sequence[Pack], sites: tuple[str, ...]) -> Iterator[dict[str, Array]]:
    """Yields each layer's values at `sites`. Layers that the caller does not reach are not computed."""
    x, layout = embed(model, packs)
    for block in model.blocks:
        x, captured = run_block(block, x, layout, sites)
        yield captured


@jax.jit
def read_out(readout: Readout, x: Float[Array, "batch slot width"]) -> Float[Array, "batch slot embedding"]:
    return split_batch(readout(x))


def final_states(model: Decoder, packs: Sequence[Pack]) -> Float[Array, "batch slot embedding"]:
    x, layout = embed(model, packs)
    for block in model.blocks:
        x, _ = run_block(block, x, layout)
    return read_out(model.readout, x)
