"""The forward pass as one compiled call a layer.

Layers of the same kind share a compilation, a pass can start at any layer, and only one layer's
weights are ever widened to float32 at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from ..models.block import Block
from ..models.config import ModelConfig
from ..models.decoder import Decoder, check_length, check_tokens
from ..models.ends import Embedding, Readout
from ..models.errors import HeadwiseError
from ..models.layout import Layout
from .packing import Pack, Packing, Tokens

Progress = Callable[[float], None]  # called with the share of the work that is done


class Cache(Protocol):
    """Keeps the finished parts of one job. A dict will do."""

    def get(self, key: str, /) -> np.ndarray | None: ...
    def __setitem__(self, key: str, value: np.ndarray, /) -> None: ...


def tokens_per_call(config: ModelConfig) -> int:
    """Enough for matmuls to run at full speed, and no more, so that activations stay in cache.

    Wide weights take longer to fetch, and each expert sees only its share of the tokens.
    """
    return 4096 if config.experts else 2048 if config.width > 1024 else 1024


def check_texts(model: Decoder, texts: Sequence[Tokens], bos: int | None) -> None:
    if len(texts) == 0:
        raise HeadwiseError("there are no texts")
    for text in texts:
        if check_tokens(text, model.config).ndim != 1:
            raise HeadwiseError("texts must be a list of lists of token ids")
        check_length(len(text) + (bos is not None), model.config)
    if bos is not None:
        check_tokens([bos], model.config)


def even_split(count: int, limit: int) -> int:
    """The size of the fewest equal calls, of at most `limit`, that cover `count`."""
    calls = -(-count // max(limit, 1))
    return -(-count // calls)


@jax.jit
def _embed(embedding: Embedding, tokens: Int[Array, "batch slot"], layout: Layout) -> Array:
    return embedding(tokens, layout)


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

    return block(x, layout, tap), captured


def captures(model: Decoder, packs: Sequence[Pack], sites: tuple[str, ...]) -> Iterator[dict[str, Array]]:
    """Yields each layer's values at `sites`. Layers that the caller does not reach are not computed."""
    x, layout = embed(model, packs)
    for block in model.blocks:
        x, captured = run_block(block, x, layout, sites)
        yield captured


@jax.jit
def read_out(readout: Readout, x: Float[Array, "batch slot width"]) -> Float[Array, "batch slot embedding"]:
    return readout(x)


def final_states(model: Decoder, packs: Sequence[Pack]) -> Float[Array, "batch slot embedding"]:
    x, layout = embed(model, packs)
    for block in model.blocks:
        x, _ = run_block(block, x, layout)
    return read_out(model.readout, x)


def map_packs(
    compute: Callable[[Sequence[Pack]], Shaped[np.ndarray, "pack slot ..."]],
    packing: Packing,
    config: ModelConfig,
    cache: Cache | None,
    progress: Progress | None,
) -> Iterator[tuple[int, Shaped[np.ndarray, "position ..."]]]:
    """Computes on batches of packs, all of one shape. Yields each text with its values, BOS included."""
    count = len(packing)
    size = even_split(count, tokens_per_call(config) // packing.width)
    for start in range(0, count, size):
        packs = [packing[index] for index in range(start, min(start + size, count))]
        key = f"{start}-{size}-{packs[-1].checksum}"
        values = None if cache is None else cache.get(key)
        if values is None:
            values = compute(packs + packs[-1:] * (size - len(packs)))
            if cache is not None:
                cache[key] = values
        for pack, own in zip(packs, values, strict=False):
            yield from ((text, own[slots]) for text, slots in pack.slots.items())
        if progress is not None:
            progress((start + len(packs)) / count)
