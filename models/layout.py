"""Where each token stands and which tokens it may attend to."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Layout(NamedTuple):
    """Describes rows that hold one padded text each, or several texts packed end to end.

    A token sees the earlier tokens of its own segment and of segment 0, which lets packed texts
    share one BOS. A batch axis of size 1 serves any batch.
    """

    positions: Int[Array, "#batch position"]
    segments: Int[Array, "#batch position"]
    # Where keys come from more tokens than these, as with a KV cache: the positions and segments of all
    # the keys' slots, and the slot of each of these tokens.
    cached: (
        tuple[Int[Array, "#batch slot"], Int[Array, "#batch slot"], Int[Array, "#batch position"]] | None
    ) = None

    @property
    def keys(self) -> "Layout":
        return self if self.cached is None else Layout(*self.cached[:2])

    @property
    def distances(self) -> Int[Array, "#batch position key"]:
        """[query, key]: how many tokens back the key stands. It means nothing where the key is hidden."""
        return self.positions[:, :, None] - self.keys.positions[:, None, :]

    @property
    def text_lengths(self) -> Int[Array, "#batch position"]:
        """The length of each token's text. In segment 0, that of the row's longest."""
        query, key = self.segments[:, :, None], self.keys.segments[:, None, :]
        in_text = ((query == key) | (query == 0)) & (key >= 0)
        return jnp.where(in_text, self.keys.positions[:, None, :] + 1, 0).max(-1)

    @staticmethod
    def from_mask(mask: Bool[Array, "batch position"]) -> "Layout":
        """Padding, on either side, takes up no positions and is never seen by the text."""
        return Layout(jnp.maximum(jnp.cumsum(mask, axis=-1) - 1, 0), jnp.where(mask, 1, -1))

    def visible(self, window: int | None) -> Bool[Array, "#batch position key"]:
        """[query, key]. Padding sees itself too, so no softmax is ever empty."""
        keys = self.keys
        query, key = self.segments[:, :, None], keys.segments[:, None, :]
        slots = jnp.arange(query.shape[1])[None] if self.cached is None else self.cached[2]
        causal = slots[:, :, None] >= jnp.arange(key.shape[2])[None, None, :]
        visible = causal & ((query == key) | (key == 0))
        if window is not None:
            visible &= self.distances < window
        return visible
