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

    @staticmethod
    def from_mask(mask: Bool[Array, "batch position"]) -> "Layout":
        """Padding, on either side, takes up no positions and is never seen by the text."""
        return Layout(jnp.maximum(jnp.cumsum(mask, axis=-1) - 1, 0), jnp.where(mask, 1, -1))

    def visible(self, window: int | None) -> Bool[Array, "#batch position position"]:
        """[query, key]. Padding sees itself too, so no softmax is ever empty."""
        query, key = self.segments[:, :, None], self.segments[:, None, :]
        causal = jnp.tri(self.segments.shape[-1], dtype=bool)[None]
        visible = causal & ((query == key) | (key == 0))
        if window is not None:
            visible &= self.positions[:, :, None] - self.positions[:, None, :] < window
        return visible
