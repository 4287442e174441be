"""What each layer holds of the earlier tokens, for decoding a few tokens at a time."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from .block import CANON_SITES, Block
from .config import RECURRENT_MIXERS, ModelConfig
from .errors import HeadwiseError
from .layout import Layout
from .mixers.attention import Attention
from .mixers.mixer import DecodingState, Tap, mixer_of
from .mixers.rotary import outgrown_rotation
from .mixers.scoring import PAIR_SITES
from .mixers.short_convolution import CANON_TAPS
from .own_parts import own_parts
from .sites import unit_shape


def declared_state(config: ModelConfig, layer: int) -> DecodingState:
    """That of the layer's mixer, and of its Canon layers."""
    mixer = mixer_of(config, own := config.layer(layer))
    if (state := mixer.decoding_state(own)) is None:
        raise HeadwiseError(f"the mixer {mixer.__name__} declares no state, so it cannot decode from a cache")
    tails = dict.fromkeys(CANON_SITES if config.canon else (), (CANON_TAPS - 1, config.width))
    # An edit may number the keys or look beyond the window, as may a module that says nothing of its reach.
    places = {place.rpartition(".")[2] for place in own_parts(config)}
    if places & set(PAIR_SITES) or (mixer is Attention and "attention" in places):
        state = state._replace(window=None)
    return state._replace(carried={**state.carried, **tails})


def state_shapes(
    config: ModelConfig, layer: int, batch: int, slots: int, *, rings: bool = True
) -> dict[str, tuple[int, ...]]:
    """The arrays of one layer's cache. A site has its slots next to last, as attention reads them."""
    state = declared_state(config, layer)
    kept = min(state.window or slots, slots) if rings else slots
    by_token = {site: unit_shape(config, site, layer) for site in state.by_token}
    shapes = {site: (batch, *shape[:-1], kept, shape[-1]) for site, shape in by_token.items()}
    return shapes | {name: (batch, *shape) for name, shape in state.carried.items()}


class KVCache(NamedTuple):
    """Of a fixed size, so that every decoding step has one shape. Padding takes up slots."""

    layers: tuple[dict[str, Array], ...]  # each with the state that its mixer declares
    mask: Bool[Array, "batch slot"]
    filled: Int[Array, ""]

    @staticmethod
    def empty(
        config: ModelConfig, *, batch: int, slots: int, dtype: DTypeLike = jnp.float32, rings: bool = True
    ) -> "KVCache":
        """With `rings`, a layer with a window keeps only so many tokens: position p in slot p mod window."""
        if batch < 1 or not 1 <= slots <= config.context:
            raise HeadwiseError(
                f"a cache needs a batch of 1 or more and 1 to {config.context} slots, not {batch} and {slots}"
            )
        shapes = (state_shapes(config, layer, batch, slots, rings=rings) for layer in range(config.layers))
        layers = tuple({name: jnp.zeros(shape, dtype) for name, shape in each.items()} for each in shapes)
        return KVCache(layers, jnp.zeros((batch, slots), bool), jnp.zeros((), jnp.int32))


def check_cache(cache: KVCache, mask: Array | np.ndarray, config: ModelConfig) -> None:
    """Refuses a cache that cannot take the tokens of `mask`, as far as that shows outside compiled code."""
    (batch, count), slots = mask.shape, cache.mask.shape[1]
    shapes = [{name: each.shape for name, each in state.items()} for state in cache.layers]
    if all(
        shapes != [state_shapes(config, at, batch, slots, rings=rings) for at in range(config.layers)]
        for rings in (True, False)
    ):
        raise HeadwiseError(f"the cache was not made for this model and a batch of {batch}")
    if count + (0 if isinstance(cache.filled, Tracer) else int(cache.filled)) > slots:
        raise HeadwiseError(f"the cache's {slots} slots have no room for {count} more tokens")
    longest = config.longest_short_text
    if longest and not any(isinstance(each, Tracer) for each in (cache.mask, mask)):
        before = np.asarray(cache.mask).sum(1)
        if _outgrows(before, before + np.asarray(mask).sum(1), longest).any():
            raise HeadwiseError(f"{outgrown_rotation(longest)}; start again from an empty cache")


def _outgrows(before: Any, after: Any, longest: int) -> Any:
    """Whether a text would read keys that longrope turned for a shorter one."""
    return (before > 0) & (before <= longest) & (after > longest)


class Extension(NamedTuple):
    """Where one call's tokens go in a cache. It is the same for every layer."""

    layout: Layout
    mask: Bool[Array, "batch slot"]  # the cache's, after the call
    start: Int[Array, ""]
    end: Int[Array, ""]
    before: Int[Array, "batch 1"]  # the texts' lengths
    after: Int[Array, "batch 1"]
    is_valid: Bool[Array, " batch"]


@partial(jax.jit, static_argnames="longest")
def extension_of(held: Array, filled: Array, mask: Array, count: Array, longest: int | None) -> Extension:
    """Adds the first `count` columns of `mask` to a cache's. Any others only fill up a compiled size."""
    joined = jax.lax.dynamic_update_slice_in_dim(held, mask, filled, axis=1)
    before, after, end = held.sum(1, keepdims=True), joined.sum(1, keepdims=True), filled + count
    # A compiled call cannot refuse. It gives NaN where `check_cache` would have.
    is_valid = jnp.broadcast_to(end <= held.shape[1], (len(mask),))
    if longest:
        is_valid &= ~_outgrows(before, after, longest)[:, 0]
    layout = Layout.from_mask(joined).at(filled + jnp.arange(mask.shape[1])[None])
    return Extension(layout, joined, filled, end.astype(filled.dtype), before, after, is_valid)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Keeping:
    """How one layer uses its part of a cache."""

    by_token: tuple[str, ...]
    ring: int | None  # how many tokens its keys are kept for, if that is fewer than the cache has slots
    by_slot: bool  # spreads a ring out over the cache's slots, for whoever numbers a pattern's keys
    layer: int = field(compare=False)  # only for errors, so that layers of one kind compile once

    @staticmethod
    def of(cache: KVCache, config: ModelConfig, layer: int, block: Block, *, by_slot: bool) -> "Keeping":
        source = config.kv_from[layer] if config.kv_from else layer
        kept = [cache.layers[source][site].shape[-2] for site in declared_state(config, source).by_token]
        ring = kept[0] if kept and kept[0] != cache.mask.shape[1] else None
        own, mixer = config.layer(layer), getattr(block, "attention", None)
        is_changed = type(mixer) is not mixer_of(config, own)
        if ring and (is_changed or getattr(mixer, "window", own.window) != own.window):
            raise HeadwiseError(
                f"layer {layer}'s attention was changed, and may look beyond the config's window, which is "
                "all that this cache keeps; make it with KVCache.empty(..., rings=False)"
            )
        return Keeping(declared_state(config, layer).by_token, ring, by_slot, layer)

    def require_whole_pattern(self, config: ModelConfig) -> None:
        """An edit of the pattern may weigh any earlier token, so the cache must still hold each."""
        if config.layer(layer := self.layer).mixer in RECURRENT_MIXERS:
            raise HeadwiseError(f"layer {layer} is recurrent, so on a cache it has no whole pattern to edit")
        if self.ring:
            raise HeadwiseError(
                f"this cache keeps only layer {layer}'s window, and an edit of its pattern may look further; "
                "make it with KVCache.empty(..., rings=False)"
            )


class LayerCache:
    """Serves one layer: its `tap` joins the call's tokens with the `state` of the earlier ones."""

    def __init__(self, state: dict[str, Array], keeping: Keeping, added: Extension, tap: Tap) -> None:
        self._state, self._keeping, self._added, self._tap = dict(state), keeping, added, tap
        self._called: set[str] = set()
        self.layout = (
            self._ring_layout(keeping.ring) if keeping.ring and not keeping.by_slot else added.layout
        )

    def tap(self, site: str, value: Array) -> Array:
        value, (when, _, name) = self._tap(site, value), site.rpartition(".")
        state, layer = self._state, self._keeping.layer
        self._called.add(site)
        if when == "before":
            return self._checked(name, state.get(name, value)).astype(value.dtype)
        if when == "after":
            state[name] = _alike(self._checked(name, value), state[name].shape, layer, name)
        elif site in self._keeping.by_token:
            old, new = state[site], self._checked(site, value)
            _alike(new, (*new.shape[:2], *old.shape[1:-2], old.shape[-1]), layer, site)
            add = self._into_ring if self._keeping.ring else self._appended
            state[site], seen = add(old, jnp.moveaxis(new, 1, -2))
            return jnp.moveaxis(seen, -2, 1)
        return value

    def _checked(self, name: str, new: Array) -> Array:
        if name not in self._state:
            raise HeadwiseError(
                f"layer {self._keeping.layer}'s mixer carries {name!r}, which its decoding_state lacks"
            )
        is_valid = jnp.expand_dims(self._added.is_valid, range(1, new.ndim))
        return jnp.where(is_valid, new, jnp.nan).astype(self._state[name].dtype)

    def _appended(self, old: Array, new: Array) -> tuple[Array, Array]:
        """Returns what the cache is to hold, and what this call attends to."""
        start, end = self._added.start, self._added.end
        is_added = jnp.expand_dims(jnp.arange(new.shape[-2]) < end - start, (*range(new.ndim - 2), -1))
        held = jax.lax.dynamic_update_slice_in_dim(old, jnp.where(is_added, new, 0), start, new.ndim - 2)
        return held, held

    def _into_ring(self, old: Array, new: Array) -> tuple[Array, Array]:
        """Likewise. A call attends to the ring as it was, and to its own tokens."""
        ring, layout = old.shape[-2], self._added.layout
        is_kept = (layout.segments >= 0) & (layout.positions >= self._added.after - ring)
        slots = jnp.where(is_kept, layout.positions % ring, ring)
        places = jnp.arange(len(old))[:, None], ..., slots, slice(None)
        held = old.at[places].set(jnp.moveaxis(new, -2, 1), mode="drop")
        if not self._keeping.by_slot:
            return held, jnp.concatenate([old, new], axis=-2)
        of_slots = jnp.expand_dims(layout.keys.positions, (*range(1, old.ndim - 2), -1))
        is_held = of_slots >= jnp.expand_dims(self._added.before, range(2, old.ndim)) - ring
        spread = jnp.where(is_held, jnp.take_along_axis(old, of_slots % ring, axis=-2), 0)
        return held, self._appended(spread, new)[1]

    def _ring_layout(self, ring: int) -> Layout:
        layout, last = self._added.layout, self._added.before - 1
        held = last - (last - jnp.arange(ring)[None]) % ring
        positions = jnp.concatenate([jnp.maximum(held, 0), layout.positions], axis=1)
        segments = jnp.concatenate([jnp.where(held >= 0, 1, -1), layout.segments], axis=1)
        return layout._replace(cached=(positions, segments, jnp.arange(ring, positions.shape[1])[None]))

    def state(self) -> dict[str, Array]:
        """What the layer holds once it has run."""
        layer = self._keeping.layer
        for name in self._state:
            if name not in self._keeping.by_token and not self._called >= {f"before.{name}", f"after.{name}"}:
                raise HeadwiseError(
                    f"layer {layer}'s mixer carries {name!r}, so it must read that from "
                    f"tap('before.{name}', zeros) and hand it on to tap('after.{name}', new)"
                )
            if name in self._keeping.by_token and name not in self._called:
                raise HeadwiseError(
                    f"a cache keeps the site {name!r}, which layer {layer}'s custom module does not "
                    f"offer; pass the value through tap({name!r}, value), or declare a decoding_state"
                )
        return self._state


def _alike(value: Array, shape: tuple[int, ...], layer: int, name: str) -> Array:
    if value.shape != shape:
        raise HeadwiseError(
            f"layer {layer}'s {name!r} has the shape {value.shape}, and its decoding_state implies {shape}"
        )
    return value
