"""What passes from layer to layer: the residual stream, and in some models more beside it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# A layer gets what earlier ones hand to it by tapping these names. They are no sites.
EARLIER_KEYS, EARLIER_VALUES, EARLIER_EMBEDDING = "earlier.k", "earlier.v", "earlier.embedding"


class Sharing(NamedTuple):
    """A layer's part in sharing keys and values. It has no layer number, so like layers compile once."""

    reads: int | None = None  # the place, in `Bundle.shared`, of those that it uses for want of its own
    is_last_reader: bool = False
    is_read: bool = False  # whether a later layer uses its own
    widest_window: int | None = None  # of this layer and all that share with it; None if one has none
    is_last_layer: bool = False  # only in a model with an embedding for each layer


def sharing(
    kv_from: Sequence[int], layer: int, window: Callable[[int], int | None], *, is_last_layer: bool
) -> Sharing:
    source = kv_from[layer] if kv_from else layer
    group = [each for each, its_source in enumerate(kv_from) if its_source == source] or [layer]
    windows = [window(each) or 0 for each in group]
    own = Sharing(widest_window=max(windows) if all(windows) else None, is_last_layer=is_last_layer)
    if source == layer:
        return own._replace(is_read=len(group) > 1)
    waiting = sorted({each for each in kv_from[layer:] if each < layer})
    return own._replace(reads=waiting.index(source), is_last_reader=layer == group[-1])


class Bundle(NamedTuple):
    """The residual stream, with what later layers have yet to read."""

    residual: Float[Array, "batch position width"]
    # Keys and values, after any edit. They are of all the tokens that are attended to, cached ones too.
    shared: tuple[tuple[Array, Array], ...] = ()
    embeddings: Float[Array, "batch position layer size"] | None = None  # the next layer's comes first


Stream = Array | Bundle  # a plain array wherever nothing goes beside the residual stream


def residual_of(stream: Stream) -> Array:
    return stream.residual if isinstance(stream, Bundle) else stream


def mapped(stream: Stream, of_tokens: Callable[[Array], Array], of_keys: Callable[[Array], Array]) -> Stream:
    """Applies `of_keys` to the shared keys and values, and `of_tokens` to the rest."""
    if not isinstance(stream, Bundle):
        return of_tokens(stream)
    rest = jax.tree.map(of_tokens, stream._replace(shared=()))
    return rest._replace(shared=jax.tree.map(of_keys, stream.shared))


class Relay:
    """Takes one layer's input apart, serves the layer through its tap, and puts its output together."""

    def __init__(self, stream: Stream, own: Sharing, tap: Callable[[str, Array], Array]) -> None:
        self._given = stream if isinstance(stream, Bundle) else Bundle(stream)
        self._own, self._tap, self.residual = own, tap, self._given.residual
        self._seen: dict[str, Array] = {}

    def tap(self, site: str, value: Array) -> Array:
        if site in (EARLIER_KEYS, EARLIER_VALUES) and self._own.reads is not None:
            value = self._given.shared[self._own.reads][site == EARLIER_VALUES]
        elif site == EARLIER_EMBEDDING and self._given.embeddings is not None:
            value = self._given.embeddings[:, :, 0]
        self._seen[site] = value = self._tap(site, value)
        return value

    def output(self, residual: Array) -> Stream:
        own, shared, embeddings = self._own, list(self._given.shared), self._given.embeddings
        if own.reads is not None and own.is_last_reader:
            del shared[own.reads]
        if own.is_read:
            shared.append((self._seen["k"], self._seen["v"]))
        # They are rolled, and not cut, so that every layer's input has one shape.
        embeddings = None if embeddings is None or own.is_last_layer else jnp.roll(embeddings, -1, axis=2)
        return Bundle(residual, tuple(shared), embeddings) if shared or embeddings is not None else residual
