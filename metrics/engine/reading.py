"""Reads the sites of every layer on any texts, for the measures that change nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from ...models.decoder import Decoder
from ...models.layout import Layout
from .batching import Progress, map_packs
from .caching import Cache
from .custom_models import check_model
from .packing import Pack, Packing, Tokens
from .passes import check_texts, model_input, run_packs
from .stage import Captured

# From one layer's sites, and the tokens and the layout of the packs, to what is kept of each token.
Read = Callable[[Captured, Int[Array, "pack slot"], Layout], Shaped[Array, "pack slot ..."]]
_by_layer = jax.jit(partial(jnp.stack, axis=2))


def read_sites(
    model: Decoder,
    texts: Sequence[Tokens],
    bos: int | None,
    sites: tuple[str, ...],
    read: Read,
    cache: Cache | None = None,
    progress: Progress | None = None,
) -> Iterator[tuple[int, Shaped[np.ndarray, "position layer ..."]]]:
    """Yields each text's number with what was `read`, BOS included, in the layers that have the `sites`."""
    check_texts(model, texts, bos)

    def compute(packs: Sequence[Pack]) -> Array:
        given, layers = model_input(packs), islice(run_packs(model, packs, sites), model.config.layers + 1)
        return _by_layer([read(seen, *given) for *_, seen in layers if seen])

    packing = Packing(texts, bos, shares_bos=check_model(model, sites).bos)
    return map_packs(compute, packing, model, cache, progress)
