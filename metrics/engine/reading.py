"""Reads the sites of every layer on any texts, for the measures that change nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from ...models.block import plain_mixer
from ...models.decoder import Decoder
from ...models.devices.backend import backend
from ...models.devices.chunks import in_blocks, joined
from ...models.layout import Layout
from ...models.mixers.scoring import PAIR_SITES, Scoring, needs_blocks
from ...models.mixers.unrolled import Unrolled
from .batching import Progress, map_packs
from .caching import Cache
from .custom_models import check_model
from .packing import Pack, Packing, Tokens
from .passes import check_texts, model_input, run_layers
from .stage import Captured, Stage, run_block

# From one layer's sites, and the tokens and the layout of the packs, to what is kept of each token.
# A long text's pattern comes for a few queries at a time, which are then all that the layout has.
Read = Callable[[Captured, Int[Array, "pack slot"], Layout], Shaped[Array, "pack slot ..."]]
_by_layer = jax.jit(partial(jnp.stack, axis=2))


def _read_in_blocks(read: Read, scoring: Scoring | Unrolled, tokens: Array) -> Shaped[Array, "pack slot ..."]:
    def of_block(queries: Int[Array, "1 query"]) -> Array:
        part = scoring.at(queries)
        return read(part.pair_sites(), tokens, part.layout)

    slots = tokens.shape[1]
    size = max(backend().attention_block ** 2 // slots, 16)
    return joined(jax.lax.map(of_block, in_blocks(jnp.arange(slots)[None], size)), slots)


def read_sites(
    model: Decoder,
    texts: Sequence[Tokens],
    bos: int | None,
    sites: tuple[str, ...],
    read: Read | Mapping[int, Read],
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Iterator[tuple[int, Shaped[np.ndarray, "position layer ..."]]]:
    """Yields each text's number with what was `read`, BOS included, in the layers that have the `sites`.

    `read` may be given by layer, and then leaves the other layers out.
    """
    check_texts(model, texts, bos)
    reads = read if isinstance(read, Mapping) else dict.fromkeys(range(-1, model.config.layers), read)
    compiled = {each: jax.jit(partial(_read_in_blocks, each)) for each in reads.values()}

    def compute(packs: Sequence[Pack]) -> Array:
        tokens, layout = model_input(packs)
        in_parts = set(sites) <= set(PAIR_SITES) and needs_blocks(tokens.shape[1], tokens.shape[1])

        def step(layer: int, stage: Stage, x: Array) -> tuple[Array, Array | None]:
            if layer not in reads:
                return run_block(stage, x, layout)[0], None
            mixer = plain_mixer(stage) if in_parts else None
            x, seen = run_block(stage, x, layout, mixer.SCORING_SITES if mixer else sites)
            if mixer:
                return x, compiled[reads[layer]](mixer.scoring(seen, layout), tokens)
            return x, reads[layer](seen, tokens, layout) if seen else None

        by_layer = run_layers(model, tokens, step, stop=model.config.layers)
        return _by_layer([kept for *_, kept in by_layer if kept is not None])

    packing = Packing(texts, bos, shares_bos=check_model(model, sites).bos)
    return map_packs(compute, packing, model, cache, progress)
