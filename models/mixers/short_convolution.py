"""A causal convolution over a few tokens, in which each channel has its own taps."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ..layers import Initialiser, along
from ..layout import Layout
from .mixer import Tap

CANON_TAPS = 4  # of Canon layers (Allen-Zhu 2025)

Channels = Float[Array, "batch position channel"]


class ShortConvolution(nnx.Module):
    """It never reads padding or another text. A cache carries its last inputs, under `name`."""

    def __init__(self, name: str, channels: int, taps: int, init: Initialiser, *, bias: bool = False) -> None:
        self.name, self.taps = name, taps
        self.weight = init.uniform(taps**-0.5, channels * taps)  # by channel; the last tap is the token's own
        self.bias = init.constant(0, channels) if bias else None

    def __call__(self, x: Channels, layout: Layout, tap: Tap) -> Channels:
        earlier = tap(f"before.{self.name}", jnp.zeros_like(x, shape=(len(x), self.taps - 1, x.shape[2])))
        if layout.masked is None:
            return self._summed(jnp.concatenate([earlier, x], axis=1), layout.positions)
        # Padding may interrupt the text, so it is moved to the row's end for the while.
        rows, is_text = jnp.arange(len(x))[:, None], layout.segments >= 0
        inputs = jnp.concatenate([earlier, x[rows, jnp.argsort(~is_text, stable=True)]], axis=1)
        counts = jnp.cumsum(is_text, axis=1)
        tap(f"after.{self.name}", inputs[rows, counts[:, -1:] + jnp.arange(self.taps - 1)[None]])
        return self._summed(inputs, None)[rows, jnp.maximum(counts - 1, 0)]

    def _summed(self, inputs: Array, positions: Array | None) -> Channels:
        """`inputs` start with those of the earlier tokens. With `positions`, no tap reaches before a text."""
        weights = self.weight[...].astype(inputs.dtype).reshape(-1, self.taps).T
        length = inputs.shape[1] - self.taps + 1
        y = weights[None, -1:] * inputs[:, -length:]
        for back in range(1, self.taps):
            term = weights[None, None, -1 - back] * inputs[:, -length - back : -back]
            y += term if positions is None else jnp.where(positions[..., None] >= back, term, 0)
        return y if self.bias is None else y + along(self.bias, y)
