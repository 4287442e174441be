"""Whether a cache holds what a model with the user's own modules needs of the earlier tokens."""

from functools import lru_cache

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from .cache import KVCache, declared_state
from .config import ModelConfig
from .decoder import Decoder, parameters
from .devices.placement import fetch
from .layers import is_matrix

TOLERANCE = 1e-3  # of the final state's size
_MOST_TOKENS = 256  # unless a window needs more


def cached_step(model: Decoder, length: int, *, rings: bool) -> tuple[float, KVCache]:
    """How far a text's last token is on a cache from what the whole text gives, as a share; and that cache.

    The text has `length` tokens, or of a long one enough to overrun each of its rings.
    """
    config = model.config
    windows = [declared_state(config, layer).window or length for layer in range(config.layers)]
    needed = [each + each // 4 + 8 for each in windows if rings and each < length]
    length = min(length, config.context, max([_MOST_TOKENS, *needed]))
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, length))

    @jax.jit
    def both_ways(model: Decoder) -> tuple[Array, Array, KVCache | None]:
        cache = KVCache.empty(config, batch=1, slots=length, rings=rings)
        if length > 1:
            cache = model(tokens[:, :-1], cache=cache).cache
        cached = model(tokens[:, -1:], capture="final", cache=cache)
        whole = model(tokens, capture="final", positions=[-1])
        return cached.captured["final"], whole.captured["final"], cached.cache

    with jax.default_matmul_precision("highest"):
        cached, whole, cache = fetch(both_ways(model))
    return float(np.abs(cached - whole).max() / (np.abs(whole).max() or 1)), cache


@lru_cache(maxsize=256)
def cache_fault(config: ModelConfig, length: int) -> str | None:
    """Why the cache that the model declares is not its true one, if it is not. It runs the model.

    Every parameter is random, since a gain that starts at 0 would hide a path.
    """
    rng = np.random.default_rng(0)
    try:
        model = Decoder(config, rngs=nnx.Rngs(0))
        for name, slot in parameters(model).items():
            spread = slot.shape[-1] ** -0.5 if is_matrix(name, slot.ndim) else 0.2
            slot.set_value(slot[...] + spread * rng.standard_normal(slot.shape, np.float32))
        error, cache = cached_step(model, length, rings=True)
    except Exception as failure:  # the user's code can fail on a cache in any way
        return f"its own code fails on a cache ({next(iter(str(failure).splitlines()), '')[:200]})"
    if not error < TOLERANCE:
        return "its own code reads more of the earlier tokens than its decoding_state declares"
    by_token = [
        held[site].tobytes()
        for at, held in enumerate(cache.layers)
        for site in declared_state(config, at).by_token
    ]
    if len(set(by_token)) < len(by_token):
        return "its cache would hold the same keys or values twice; declare them once in a decoding_state"
    return None
