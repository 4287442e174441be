"""Reads slices of frozen bfloat16 weights inside a compiled loop without widening all of them."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def slice_rows(weights: Array, start: Int[Array, ""], size: int) -> Array:
    """`weights[start : start + size]`; bfloat16 comes back as float32."""
    if weights.dtype == jnp.bfloat16:
        return _widened_rows(weights, start, size)
    return jax.lax.dynamic_slice_in_dim(weights, start, size)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _widened_rows(weights: Array, start: Array, size: int) -> Float[Array, "..."]:
    # XLA on CPU has no bfloat16 slice: it converts the whole tensor to float32 ahead of the loop.
    # Slicing the bits avoids that, and the barrier keeps it from copying all the bits instead.
    weights, start = jax.lax.optimization_barrier((weights, start))
    bits = jax.lax.dynamic_slice_in_dim(jax.lax.bitcast_convert_type(weights, jnp.uint16), start, size)
    return jax.lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)


@_widened_rows.defjvp
def _widened_rows_jvp(
    size: int, primals: tuple[Array, Array], tangents: tuple[Array, object]
) -> tuple[Array, Array]:
    """A bit cast alone would make the weights' gradient zero."""
    tangent = jax.lax.dynamic_slice_in_dim(tangents[0], primals[1], size)
    return _widened_rows(*primals, size), tangent.astype(jnp.float32)
