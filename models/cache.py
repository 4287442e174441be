"""The keys and values of earlier tokens, for decoding a few tokens at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .config import ModelConfig
from .errors import HeadwiseError
from .layout import Layout
from .sites import Tap


class KVCache(NamedTuple):
    """Of a fixed size, so that every decoding step has one shape. Padding takes up slots."""

    keys: tuple[Float[Array, "batch kv_head slot size"], ...]  # by layer
    values: tuple[Float[Array, "batch kv_head slot size"], ...]
    mask: Bool[Array, "batch slot"]
    filled: Int[Array, ""]

    @staticmethod
    def empty(config: ModelConfig, *, batch: int, slots: int, dtype: DTypeLike = jnp.float32) -> "KVCache":
        if batch < 1 or not 1 <= slots <= config.context:
            raise HeadwiseError(
                f"a cache needs a batch of 1 or more and 1 to {config.context} slots, not {batch} and {slots}"
            )
        shape = (batch, config.kv_heads, slots, config.head_size)
        keys, values = (tuple(jnp.zeros(shape, dtype) for _ in range(config.layers)) for _ in range(2))
        return KVCache(keys, values, jnp.zeros((batch, slots), bool), jnp.zeros((), jnp.int32))


class Extension:
    """Adds one call's tokens to a cache, as an edit that turns their keys and values into everyone's."""

    def __init__(self, cache: KVCache, mask: Bool[Array, "batch position"], config: ModelConfig) -> None:
        (batch, count), slots = mask.shape, cache.mask.shape[1]
        if len(cache.keys) != config.layers or cache.keys[0].shape != (
            batch,
            config.kv_heads,
            slots,
            config.head_size,
        ):
            raise HeadwiseError(f"the cache was not made for this model and a batch of {batch}")
        if count + (0 if isinstance(cache.filled, Tracer) else int(cache.filled)) > slots:
            raise HeadwiseError(f"the cache's {slots} slots have no room for {count} more tokens")
        self._start, self._end = cache.filled, cache.filled + count
        self._mask = jax.lax.dynamic_update_slice_in_dim(cache.mask, mask, cache.filled, axis=1)
        self._stored = {"k": list(cache.keys), "v": list(cache.values)}
        positions, segments, _ = Layout.from_mask(self._mask)
        new = cache.filled + jnp.arange(count)
        self.layout = Layout(positions[:, new], segments[:, new], (positions, segments, new[None]))

    def at(self, layer: int, tap: Tap) -> Tap:
        def extend(site: str, value: Array) -> Array:
            value = tap(site, value)
            if site not in self._stored:
                return value
            stored = self._stored[site]
            # A compiled call cannot refuse a full cache, and would overwrite its end in silence.
            new = jnp.where(self._end <= self._mask.shape[1], value, jnp.nan).astype(stored[layer].dtype)
            stored[layer] = jax.lax.dynamic_update_slice_in_dim(
                stored[layer], new.swapaxes(1, 2), self._start, axis=2
            )
            return stored[layer].swapaxes(1, 2)

        return extend

    def cache(self) -> KVCache:
        return KVCache(tuple(self._stored["k"]), tuple(self._stored["v"]), self._mask, self._end)
