"""What each layer holds of the earlier tokens, for decoding a few tokens at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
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


class Extension:
    """Adds one call's tokens to a cache, as a tap that joins them with the state of the earlier ones."""

    def __init__(
        self,
        cache: KVCache,
        mask: Bool[Array, "batch position"],
        config: ModelConfig,
        *,
        by_slot: bool = False,
    ) -> None:
        """`by_slot` spreads each ring out over the cache's slots, for whoever numbers a pattern's keys."""
        self._by_slot = by_slot
        (batch, count), slots = mask.shape, cache.mask.shape[1]
        shapes = [{name: each.shape for name, each in state.items()} for state in cache.layers]
        if all(
            shapes != [state_shapes(config, at, batch, slots, rings=rings) for at in range(config.layers)]
            for rings in (True, False)
        ):
            raise HeadwiseError(f"the cache was not made for this model and a batch of {batch}")
        if count + (0 if isinstance(cache.filled, Tracer) else int(cache.filled)) > slots:
            raise HeadwiseError(f"the cache's {slots} slots have no room for {count} more tokens")
        self._start, self._end = cache.filled, cache.filled + count
        self._mask = jax.lax.dynamic_update_slice_in_dim(cache.mask, mask, cache.filled, axis=1)
        self._config, self._layers = config, tuple(map(dict, cache.layers))
        self._taps: list[set[str]] = [set() for _ in cache.layers]  # those that each layer has called
        self._before, self._after = cache.mask.sum(1, keepdims=True), self._mask.sum(1, keepdims=True)
        # A compiled call cannot refuse. It gives NaN where it would overwrite the cache's end in silence,
        # or read keys that longrope turned for a shorter text.
        self._is_valid = jnp.broadcast_to(self._end <= slots, (batch,))
        if longest := config.longest_short_text:
            is_stale = ((self._before > 0) & (self._before <= longest) & (self._after > longest))[:, 0]
            if not isinstance(is_stale, Tracer) and is_stale.any():
                raise HeadwiseError(f"{outgrown_rotation(longest)}; start again from an empty cache")
            self._is_valid &= ~is_stale
        whole, new = Layout.from_mask(self._mask), cache.filled + jnp.arange(count)
        self.layout = whole.at(new[None])

    def at(self, layer: int, block: Block, tap: Tap) -> tuple[Layout, Tap]:
        """The layout and the tap with which to run a layer."""
        state, by_token = self._layers[layer], declared_state(self._config, layer).by_token
        ring = self._ring(layer, block)

        def checked(name: str, new: Array) -> Array:
            if name not in state:
                raise HeadwiseError(f"layer {layer}'s mixer carries {name!r}, which its decoding_state lacks")
            is_valid = jnp.expand_dims(self._is_valid, range(1, new.ndim))
            return jnp.where(is_valid, new, jnp.nan).astype(state[name].dtype)

        def extend(site: str, value: Array) -> Array:
            value, (when, _, name) = tap(site, value), site.rpartition(".")
            self._taps[layer].add(site)
            if when == "before":
                return checked(name, state.get(name, value)).astype(value.dtype)
            if when == "after":
                state[name] = _alike(checked(name, value), state[name].shape, layer, name)
            elif site in by_token:
                old, new = state[site], checked(site, value)
                _alike(new, (*new.shape[:2], *old.shape[1:-2], old.shape[-1]), layer, site)
                state[site], seen = (self._into_ring if ring else self._appended)(
                    old, jnp.moveaxis(new, 1, -2)
                )
                return jnp.moveaxis(seen, -2, 1)
            return value

        return self._ring_layout(ring) if ring and not self._by_slot else self.layout, extend

    def _appended(self, old: Array, new: Array) -> tuple[Array, Array]:
        """Returns what the cache is to hold, and what this call attends to."""
        held = jax.lax.dynamic_update_slice_in_dim(old, new, self._start, new.ndim - 2)
        return held, held

    def _into_ring(self, old: Array, new: Array) -> tuple[Array, Array]:
        """Likewise. A call attends to the ring as it was, and to its own tokens."""
        ring, positions = old.shape[-2], self.layout.positions
        is_kept = (self.layout.segments >= 0) & (positions >= self._after - ring)
        places = jnp.arange(len(old))[:, None], ..., jnp.where(is_kept, positions % ring, ring), slice(None)
        held = old.at[places].set(jnp.moveaxis(new, -2, 1), mode="drop")
        if not self._by_slot:
            return held, jnp.concatenate([old, new], axis=-2)
        of_slots = jnp.expand_dims(self.layout.keys.positions, (*range(1, old.ndim - 2), -1))
        is_held = of_slots >= jnp.expand_dims(self._before, range(2, old.ndim)) - ring
        spread = jnp.where(is_held, jnp.take_along_axis(old, of_slots % ring, axis=-2), 0)
        return held, self._appended(spread, new)[1]

    def _ring_layout(self, ring: int) -> Layout:
        held = self._before - 1 - (self._before - 1 - jnp.arange(ring)[None]) % ring
        positions = jnp.concatenate([jnp.maximum(held, 0), self.layout.positions], axis=1)
        segments = jnp.concatenate([jnp.where(held >= 0, 1, -1), self.layout.segments], axis=1)
        return self.layout._replace(cached=(positions, segments, jnp.arange(ring, positions.shape[1])[None]))

    def _ring(self, layer: int, block: Block) -> int | None:
        """How many tokens the layer's keys are kept for, if that is fewer than the cache has slots."""
        config = self._config
        source = config.kv_from[layer] if config.kv_from else layer
        kept = [self._layers[source][site].shape[-2] for site in declared_state(config, source).by_token]
        if not kept or kept[0] == self._mask.shape[1]:
            return None
        own, mixer = config.layer(layer), getattr(block, "attention", None)
        if type(mixer) is not mixer_of(config, own) or getattr(mixer, "window", own.window) != own.window:
            raise HeadwiseError(
                f"layer {layer}'s attention was changed, and may look beyond the config's window, which is "
                "all that this cache keeps; make it with KVCache.empty(..., rings=False)"
            )
        return kept[0]

    def require_whole_pattern(self, layer: int, block: Block) -> None:
        """An edit of the pattern may weigh any earlier token, so the cache must still hold each."""
        if self._config.layer(layer).mixer in RECURRENT_MIXERS:
            raise HeadwiseError(f"layer {layer} is recurrent, so on a cache it has no whole pattern to edit")
        if self._ring(layer, block):
            raise HeadwiseError(
                f"this cache keeps only layer {layer}'s window, and an edit of its pattern may look further; "
                "make it with KVCache.empty(..., rings=False)"
            )

    def cache(self) -> KVCache:
        for layer, taps in enumerate(self._taps):
            state = declared_state(self._config, layer)
            for name in state.carried:
                if not taps >= {f"before.{name}", f"after.{name}"}:
                    raise HeadwiseError(
                        f"layer {layer}'s mixer carries {name!r}, so it must read that from "
                        f"tap('before.{name}', zeros) and hand it on to tap('after.{name}', new)"
                    )
            if untapped := [site for site in state.by_token if site not in taps]:
                raise HeadwiseError(
                    f"a cache keeps the site {untapped[0]!r}, which layer {layer}'s custom module does not "
                    f"offer; pass the value through tap({untapped[0]!r}, value), or declare a decoding_state"
                )
        return KVCache(self._layers, self._mask, self._end)


def _alike(value: Array, shape: tuple[int, ...], layer: int, name: str) -> Array:
    if value.shape != shape:
        raise HeadwiseError(
            f"layer {layer}'s {name!r} has the shape {value.shape}, and its decoding_state implies {shape}"
        )
    return value
