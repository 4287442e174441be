"""Whether a cache holds what a model with the user's own modules needs of the earlier tokens."""

from functools import lru_cache

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from .cache import KVCache
from .config import ModelConfig
from .decoder import Decoder, parameters
from .devices.placement import fetch
from .layers import is_matrix

_TOKENS = 8


def cached_step(model: Decoder) -> tuple[float, KVCache]:
    """How far one token's output on a cache is from that on the whole text, as a share; and that cache."""
    length = min(model.config.context, _TOKENS)
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length))

    @jax.jit
    def both_ways(model: Decoder) -> tuple[Array, Array, KVCache | None]:
        cache = KVCache.empty(model.config, batch=1, slots=length, rings=False)
        if length > 1:
            cache = model(tokens[:, :-1], cache=cache).cache
        cached, whole = model(tokens[:, -1:], capture="final", cache=cache), model(tokens, capture="final")
        return cached.captured["final"][0, -1], whole.captured["final"][0, -1], cached.cache

    cached, whole, cache = fetch(both_ways(model))
    return float(np.abs(cached - whole).max() / (np.abs(whole).max() or 1)), cache


@lru_cache(maxsize=256)
def has_true_cache(config: ModelConfig) -> bool:
    """Whether the model decodes rightly from its cache, and that holds no array twice. It runs the model.

    Every parameter is random, since a gain that starts at 0 would hide a path.
    """
    rng = np.random.default_rng(0)
    try:
        model = Decoder(config, rngs=nnx.Rngs(0))
        for name, slot in parameters(model).items():
            spread = slot.shape[-1] ** -0.5 if is_matrix(name, slot.ndim) else 0.2
            slot.set_value(slot[...] + spread * rng.standard_normal(slot.shape, np.float32))
        with jax.default_matmul_precision("highest"):
            error, cache = cached_step(model)
    except Exception:  # the user's code can fail on a cache in any way
        return False
    arrays = [each.tobytes() for each in jax.tree.leaves(cache.layers) if each.size]
    return error < 1e-3 and len(set(arrays)) == len(arrays)
