"""Runs each expert on its own tokens alone, dropping none.

Compiled code needs fixed shapes, and small matmuls are slow. So each expert makes one pass over
all its tokens, padded to the next of a few sizes that the loop chooses among as it runs.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .config import Activation
from .layers import ACTIVATIONS, contract
from .widening import slice_rows

Weights = tuple[Array, ...]  # gate, up and down
# Multiples of an expert's mean load: close together where most loads fall.
_LOADS = (0.25, 0.5, 0.75, 1, 1.125, 1.25, 1.5, 2, 3, 4, 8, 16)


def _padded_sizes(tokens: int, mean_load: float) -> list[int]:
    return sorted({0, tokens, *(min(16 * math.ceil(load * mean_load / 16), tokens) for load in _LOADS)})


def _expert(
    activation: Activation, weights: Weights, x: Float[Array, "row width"]
) -> Float[Array, "row width"]:
    gate, up, down = weights
    hidden = ACTIVATIONS[activation](contract("ri,oi->ro", x, gate)) * contract("ri,oi->ro", x, up)
    return contract("ri,oi->ro", hidden, down)


# Compiled here, or a model that is called outside `jit` would compile the loop anew on each call.
@partial(jax.jit, static_argnames="activation")
def dispatch(
    activation: Activation,
    weights: Weights,
    x: Float[Array, "token width"],
    chosen: Int[Array, "token k"],
    shares: Float[Array, "token k"],
) -> Float[Array, "token width"]:
    """For each token, the outputs of its `chosen` experts, weighted by `shares` and summed."""
    tokens, count = x.shape[0], weights[0].shape[0]
    token = jnp.broadcast_to(jnp.arange(tokens)[:, None], chosen.shape)
    # By expert and token. An edit may choose one expert twice; its shares then add.
    share = jnp.zeros((count, tokens), x.dtype).at[chosen, token].add(shares)
    used = jnp.zeros((count, tokens), bool).at[chosen, token].set(True)
    # Each expert's tokens, in front; what follows them is out of range, so reads give 0 and writes vanish.
    place = jnp.cumsum(used, axis=1)[chosen, token] - 1
    queue = jnp.full((count, tokens), tokens).at[chosen, place].set(token)
    sizes = _padded_sizes(tokens, chosen.size / count)
    branch = (used.sum(1)[:, None] > jnp.array([sizes])).sum(1)

    def run(size: int, total: Array, own: Weights, queue: Array, share: Array) -> Array:
        if size == 0:
            return total
        rows = queue[:size]
        y = _expert(activation, own, x.at[rows].get(mode="fill", fill_value=0))
        return total.at[rows].add(y * share.at[rows].get(mode="fill", fill_value=0)[:, None], mode="drop")

    # Scanning over the weights gives the cheapest gradient, but would widen bfloat16 ones all at once.
    narrow = any(each.dtype == jnp.bfloat16 for each in weights)

    # Without the checkpoint, a gradient would store every branch's intermediates for every expert.
    @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def step(total: Array, of_expert: tuple) -> tuple[Array, None]:
        own, branch, queue, share = of_expert
        if narrow:
            own = tuple(slice_rows(each, own, 1)[0] for each in weights)
        return jax.lax.switch(branch, [partial(run, size) for size in sizes], total, own, queue, share), None

    return jax.lax.scan(
        step, jnp.zeros_like(x), (jnp.arange(count) if narrow else weights, branch, queue, share)
    )[0]
