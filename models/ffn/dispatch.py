"""Runs each expert on its own tokens alone, dropping none, on one device or on a mesh."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..config import Activation
from ..devices.backend import Kernels, matmul_precision
from ..devices.branches import update_by_branch
from ..devices.placement import batch_spec, mesh_of, partition
from ..devices.weight_slices import slice_rows
from ..layers import ACTIVATIONS, contract

Weights = tuple[Array, ...]  # in the order of `EXPERT_AXES`; the biases may be absent
EXPERT_AXES = {
    "gate": ("experts", "ffn", "width"),
    "up": ("experts", "ffn", "width"),
    "down": ("experts", "width", "ffn"),
    "gate_bias": ("experts", "ffn"),
    "up_bias": ("experts", "ffn"),
}
# The multiples of the mean load to which an expert's tokens are padded, each with the least size of matrix
# that has it. Every one is compiled, which for a small expert costs more than the padding that it saves.
_LOADS = {
    0: (1.5, 4),
    2**12: (0.25, 0.5, 0.75, 1, 1.125, 1.25, 2, 3, 8, 16),
    2**18: (0.375, 0.625, 0.875, 1.75, 2.375, 3.5, 6),
}
# The tokens that a GPU runs through an expert in the time that it takes to copy one. Estimated, not measured.
_COPY_COST = 64
WEIGHTS_AT_ONCE = 2**28  # that tiles copy
_RAGGED_ROWS = 128  # a TPU tiles any other multiple poorly


def _padded_sizes(tokens: int, mean_load: float, expert_size: int) -> list[int]:
    loads = [load for least, more in _LOADS.items() if expert_size >= least for load in more]
    return sorted({tokens, *(min(16 * math.ceil(load * mean_load / 16), tokens) for load in loads)})


class Gating(NamedTuple):
    """How an expert joins its two projections. `Experts` describes the `limit` and the `slope`."""

    activation: Activation
    limit: float | None = None
    slope: float = 1.0

    def __call__(self, projections: Sequence[Array], biases: Sequence[Array]) -> Array:
        """Each holds the gate's and then the up projection's. `biases` may be empty."""
        gate, up = projections
        if biases:
            gate, up = gate + biases[0].astype(gate.dtype), up + biases[1].astype(up.dtype)
        if self.limit is None:
            return ACTIVATIONS[self.activation](gate) * up
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.slope * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


# Compiled here, or a model that is called outside `jit` would compile the loop anew on each call.
@partial(jax.jit, static_argnums=(0, 1))
def dispatch(
    gating: Gating,
    kernels: Kernels,
    weights: Weights,
    x: Float[Array, "token width"],
    chosen: Int[Array, "token k"],
    shares: Float[Array, "token k"],
) -> Float[Array, "token width"]:
    """For each token, the outputs of its `chosen` experts, weighted by `shares` and summed."""
    count, mesh = len(weights[0]), mesh_of(weights[0])
    looped = partial(_looped, count)
    run = {"loop": looped, "tiled": _tiled, "grouped": _grouped}[kernels.experts]
    if mesh is None:
        return run(gating, weights, x, chosen, shares)
    specs = tuple(
        partition(axes, each.shape, None, mesh.shape)
        for axes, each in zip(EXPERT_AXES.values(), weights, strict=False)
    )
    if kernels.experts == "tiled" and specs[0][0] and mesh.shape["model"] > 1:
        run = looped  # tiles cannot skip the choices of other devices

    def on_device(weights: Weights, x: Array, chosen: Array, shares: Array) -> Array:
        """A device has some experts, or a slice of every expert, and adds its part to the sum."""
        if axis := specs[0][0]:
            chosen = chosen - jax.lax.axis_index(axis) * len(weights[0])
            chosen = jnp.where(chosen < 0, count, chosen)
        y = run(gating, weights, x, chosen, shares)
        return jax.lax.psum(y, "model") if "model" in specs[0] else y

    rows = batch_spec(len(x), mesh)
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(specs, rows, rows, rows), out_specs=rows, check_vma=False
    )(weights, x, chosen, shares)


def _grouped(gating: Gating, weights: Weights, x: Array, chosen: Array, shares: Array) -> Array:
    """Tokens sorted by expert, in one ragged matmul. A choice beyond `weights` is skipped.

    A TPU runs every expert on every row unless the rows are a multiple of 8, and at the precision `high`.
    """
    order = jnp.pad(jnp.argsort(chosen.ravel()), (0, -chosen.size % _RAGGED_ROWS))
    precision = "highest" if matmul_precision() == "high" else matmul_precision()
    sizes = jnp.zeros(len(weights[0]), jnp.int32).at[chosen.ravel()].add(1, mode="drop")
    ours = (jnp.arange(len(order)) < sizes.sum())[:, None]

    def linear(x: Array, weight: Array) -> Array:
        y = jax.lax.ragged_dot(
            jnp.where(ours, x, 0), weight.swapaxes(1, 2).astype(x.dtype), sizes, precision=precision
        )
        return jnp.where(ours, y, 0)

    rows, (gate, up, down, *biases) = order // chosen.shape[1], weights
    own, experts = x[rows], chosen.ravel()[order]
    hidden = gating([linear(own, gate), linear(own, up)], [each[experts] for each in biases])
    return jnp.zeros_like(x).at[rows].add(linear(hidden, down) * shares.ravel()[order, None])


def _tiled(gating: Gating, weights: Weights, x: Array, chosen: Array, shares: Array) -> Array:
    """Each expert's tokens in tiles of one size, and many tiles in one batched matmul.

    No shape depends on the routing, so the device never waits for the host. Each tile reads a copy of its
    expert's weights, so larger tiles copy less, and smaller ones pad less.
    """
    count, experts = len(weights[0]), jnp.clip(chosen.ravel(), 0, len(weights[0]) - 1)
    size = max(2 ** round(math.log2(_COPY_COST * experts.size / count) / 2), 8)
    most_tiles = min(experts.size // size + count, experts.size)
    steps = math.ceil(most_tiles / max(WEIGHTS_AT_ONCE // (3 * weights[0].size // count), 1))
    tiles = steps * math.ceil(most_tiles / steps)

    loads, order = jnp.bincount(experts, length=count), jnp.argsort(experts)
    padding = -loads % size
    place = (
        jnp.zeros_like(order)
        .at[order]
        .set(jnp.arange(experts.size) + (jnp.cumsum(padding) - padding)[experts[order]])
    )
    tokens = jnp.zeros(tiles * size, int).at[place].set(jnp.arange(experts.size) // chosen.shape[1])
    owners = jnp.repeat(jnp.arange(count), (loads + padding) // size, total_repeat_length=tiles)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]  (a gradient would keep every copy)
    def step(of_tiles: tuple[Array, Array]) -> Array:
        tokens, owners = of_tiles
        gate, up, down, *biases = (each[owners] for each in weights)
        own, linear = x[tokens], partial(contract, "tri,toi->tro")
        return linear(gating([linear(own, gate), linear(own, up)], [each[:, None] for each in biases]), down)

    y = jax.lax.map(step, (tokens.reshape(steps, -1, size), owners.reshape(steps, -1)))
    return (y.reshape(tiles * size, -1)[place.reshape(chosen.shape)] * shares[..., None]).sum(1)


def _looped(among: int, gating: Gating, weights: Weights, x: Array, chosen: Array, shares: Array) -> Array:
    """A loop over `weights`, which are some of `among` experts. A choice beyond them is skipped.

    Compiled code needs fixed shapes, and small matmuls are slow. So each expert makes one pass over
    all its tokens, padded to the next of a few sizes that the loop chooses among as it runs.
    """
    tokens, count = x.shape[0], weights[0].shape[0]
    token = jnp.broadcast_to(jnp.arange(tokens)[:, None], chosen.shape)
    used = jnp.zeros((count, tokens), bool).at[chosen, token].set(True)
    # Each expert's tokens, in front; what follows them is out of range, so what it gives is dropped.
    place = jnp.cumsum(used, axis=1)[chosen, token] - 1
    queue = jnp.full((count, tokens), tokens).at[chosen, place].set(token)
    share = jnp.zeros((count, tokens), x.dtype).at[chosen, place].add(shares)  # an edit may choose one twice
    sizes = _padded_sizes(tokens, chosen.size / among, weights[0].size // count)
    branch = (used.sum(1)[:, None] > jnp.array([[0, *sizes]])).sum(1)

    # Scanning over the weights gives the cheapest gradient, but would cast bfloat16 ones all at once.
    narrow = any(each.dtype == jnp.bfloat16 for each in weights)

    def run(size: int, total: Array, operands: tuple[Array, ...]) -> Array:
        x, queue, share, gate_and_up, down, *biases = operands
        rows = queue[:size]
        projections = contract("ri,oi->ro", x.at[rows].get(mode="clip"), gate_and_up)
        hidden = gating(jnp.split(projections, 2, axis=1), [each[None] for each in biases])
        return total.at[rows].add(contract("ri,oi->ro", hidden * share[:size, None], down), mode="drop")

    # Without the checkpoint, a gradient would store every branch's intermediates for every expert.
    @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def step(total: Array, of_expert: tuple) -> tuple[Array, None]:
        expert, branch, queue, share = of_expert
        if narrow:
            expert = tuple(slice_rows(each, expert, 1)[0] for each in weights)
        # The slice is a copy anyway, and one wide matmul keeps the cores busier than two.
        operands = (x, queue, share, jnp.concatenate(expert[:2]), *expert[2:])
        return update_by_branch([partial(run, size) for size in sizes], branch, total, operands), None

    return jax.lax.scan(
        step, jnp.zeros_like(x), (jnp.arange(count) if narrow else weights, branch, queue, share)
    )[0]
