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
from .mixers.rotary import outgrown_rotation
from .sites import Tap


def cached_sites(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The two sites that a cache holds, as its keys and its values, each with its heads and their size."""
    if latent := config.latent:
        return {"shared_key": (1, latent.shared_key_size), "kv_latent": (1, latent.kv_rank)}
    return dict.fromkeys("kv", (config.kv_heads, config.head_size))


class KVCache(NamedTuple):
    """Of a fixed size, so that every decoding step has one shape. Padding takes up slots."""

    keys: tuple[Float[Array, "batch kv_head slot size"], ...]  # by layer
    values: tuple[Float[Array, "batch kv_head slot value_size"], ...]
    mask: Bool[Array, "batch slot"]
    filled: Int[Array, ""]

    @staticmethod
    def empty(config: ModelConfig, *, batch: int, slots: int, dtype: DTypeLike = jnp.float32) -> "KVCache":
        if batch < 1 or not 1 <= slots <= config.context:
            raise HeadwiseError(
                f"a cache needs a batch of 1 or more and 1 to {config.context} slots, not {batch} and {slots}"
            )
        keys, values = (
            tuple(jnp.zeros((batch, heads, slots, size), dtype) for _ in range(config.layers))
            for heads, size in cached_sites(config).values()
        )
        return KVCache(keys, values, jnp.zeros((batch, slots), bool), jnp.zeros((), jnp.int32))


class Extension:
    """Adds one call's tokens to a cache, as an edit that turns their keys and values into everyone's."""

    def __init__(self, cache: KVCache, mask: Bool[Array, "batch position"], config: ModelConfig) -> None:
        (batch, count), slots = mask.shape, cache.mask.shape[1]
        shapes = [(batch, heads, slots, size) for heads, size in cached_sites(config).values()]
        if len(cache.keys) != config.layers or [cache.keys[0].shape, cache.values[0].shape] != shapes:
            raise HeadwiseError(f"the cache was not made for this model and a batch of {batch}")
        if count + (0 if isinstance(cache.filled, Tracer) else int(cache.filled)) > slots:
            raise HeadwiseError(f"the cache's {slots} slots have no room for {count} more tokens")
        self._start, self._end = cache.filled, cache.filled + count
        self._mask = jax.lax.dynamic_update_slice_in_dim(cache.mask, mask, cache.filled, axis=1)
        self._stored = dict(zip(cached_sites(config), (list(cache.keys), list(cache.values)), strict=True))
        # A compiled call cannot refuse. It gives NaN where it would overwrite the cache's end in silence,
        # or read keys that longrope turned for a shorter text.
        self._is_valid = jnp.broadcast_to(self._end <= slots, (batch,))
        if longest := config.longest_short_text:
            before = cache.mask.sum(1)
            is_stale = (before > 0) & (before <= longest) & (self._mask.sum(1) > longest)
            if not isinstance(is_stale, Tracer) and is_stale.any():
                raise HeadwiseError(f"{outgrown_rotation(longest)}; start again from an empty cache")
            self._is_valid &= ~is_stale
        positions, segments, _ = Layout.from_mask(self._mask)
        new = cache.filled + jnp.arange(count)
        self.layout = Layout(positions[:, new], segments[:, new], (positions, segments, new[None]))

    def at(self, layer: int, tap: Tap) -> Tap:
        def extend(site: str, value: Array) -> Array:
            value = tap(site, value)
            if site not in self._stored:
                return value
            stored = self._stored[site]
            by_head = value if value.ndim == 4 else value[:, :, None]
            new = jnp.where(self._is_valid[:, None, None, None], by_head, jnp.nan).astype(stored[layer].dtype)
            stored[layer] = jax.lax.dynamic_update_slice_in_dim(
                stored[layer], new.swapaxes(1, 2), self._start, axis=2
            )
            return stored[layer].swapaxes(1, 2).reshape(len(value), -1, *value.shape[2:])

        return extend

    def cache(self) -> KVCache:
        keys, values = map(tuple, self._stored.values())
        return KVCache(keys, values, self._mask, self._end)
