"""What each layer's mixer holds of the earlier tokens, for decoding a few tokens at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from .config import ModelConfig
from .errors import HeadwiseError
from .layout import Layout
from .mixers.mixer import DecodingState, Tap, mixer_named
from .mixers.rotary import outgrown_rotation
from .sites import unit_shape


def _declared_state(config: ModelConfig, layer: int) -> DecodingState:
    own = config.layer(layer)
    if (state := mixer_named(own.mixer).decoding_state(own)) is None:
        raise HeadwiseError(f"the mixer {own.mixer} declares no state, so it cannot decode from a cache")
    return state


def state_shapes(config: ModelConfig, layer: int, batch: int, slots: int) -> dict[str, tuple[int, ...]]:
    """The arrays of one layer's cache. A site has its slots next to last, as attention reads them."""
    state = _declared_state(config, layer)
    by_token = {site: unit_shape(config, site, layer) for site in state.by_token}
    shapes = {site: (batch, *shape[:-1], slots, shape[-1]) for site, shape in by_token.items()}
    return shapes | {name: (batch, *shape) for name, shape in state.carried.items()}


class KVCache(NamedTuple):
    """Of a fixed size, so that every decoding step has one shape. Padding takes up slots."""

    layers: tuple[dict[str, Array], ...]  # each with the state that its mixer declares
    mask: Bool[Array, "batch slot"]
    filled: Int[Array, ""]

    @staticmethod
    def empty(config: ModelConfig, *, batch: int, slots: int, dtype: DTypeLike = jnp.float32) -> "KVCache":
        if batch < 1 or not 1 <= slots <= config.context:
            raise HeadwiseError(
                f"a cache needs a batch of 1 or more and 1 to {config.context} slots, not {batch} and {slots}"
            )
        layers = tuple(
            {name: jnp.zeros(shape, dtype) for name, shape in state_shapes(config, at, batch, slots).items()}
            for at in range(config.layers)
        )
        return KVCache(layers, jnp.zeros((batch, slots), bool), jnp.zeros((), jnp.int32))


class Extension:
    """Adds one call's tokens to a cache, as a tap that joins them with the state of the earlier ones."""

    def __init__(self, cache: KVCache, mask: Bool[Array, "batch position"], config: ModelConfig) -> None:
        (batch, count), slots = mask.shape, cache.mask.shape[1]
        shapes = [{name: each.shape for name, each in state.items()} for state in cache.layers]
        if shapes != [state_shapes(config, layer, batch, slots) for layer in range(config.layers)]:
            raise HeadwiseError(f"the cache was not made for this model and a batch of {batch}")
        if count + (0 if isinstance(cache.filled, Tracer) else int(cache.filled)) > slots:
            raise HeadwiseError(f"the cache's {slots} slots have no room for {count} more tokens")
        self._start, self._end = cache.filled, cache.filled + count
        self._mask = jax.lax.dynamic_update_slice_in_dim(cache.mask, mask, cache.filled, axis=1)
        self._config, self._layers = config, tuple(map(dict, cache.layers))
        self._taps: list[set[str]] = [set() for _ in cache.layers]  # those that each layer has called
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
        state, by_token = self._layers[layer], _declared_state(self._config, layer).by_token

        def checked(name: str, new: Array) -> Array:
            is_valid = jnp.expand_dims(self._is_valid, range(1, new.ndim))
            return jnp.where(is_valid, new, jnp.nan).astype(state[name].dtype)

        def extend(site: str, value: Array) -> Array:
            value, (when, _, name) = tap(site, value), site.rpartition(".")
            self._taps[layer].add(site)
            if when == "before":
                return checked(name, state[name]).astype(value.dtype)
            if when == "after":
                state[name] = checked(name, value)
            elif site in by_token:
                new = jnp.moveaxis(checked(site, value), 1, -2)
                state[site] = jax.lax.dynamic_update_slice_in_dim(state[site], new, self._start, new.ndim - 2)
                return jnp.moveaxis(state[site], -2, 1)
            return value

        return extend

    def cache(self) -> KVCache:
        for layer, taps in enumerate(self._taps):
            for name in _declared_state(self._config, layer).carried:
                if not taps >= {f"before.{name}", f"after.{name}"}:
                    raise HeadwiseError(
                        f"layer {layer}'s mixer carries {name!r}, so it must read that from "
                        f"tap('before.{name}', zeros) and hand it on to tap('after.{name}', new)"
                    )
        return KVCache(self._layers, self._mask, self._end)
