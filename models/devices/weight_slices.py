"""Reads slices of frozen bfloat16 weights inside a compiled loop without casting all of them to float32."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def slice_rows(weights: Array, start: Int[Array, ""], size: int, parts: int = 1) -> Array:
    """`weights[start : start + size]`, or those rows of each of its equal `parts`. bfloat16 gives float32."""
    return (_rows_in_float32 if weights.dtype == jnp.bfloat16 else _rows)(weights, start, size, parts)


def _rows(weights: Array, start: Array, size: int, parts: int) -> Array:
    if parts == 1:
        return jax.lax.dynamic_slice_in_dim(weights, start, size)
    rows = jax.lax.dynamic_slice_in_dim(weights.reshape(parts, -1, *weights.shape[1:]), start, size, axis=1)
    return rows.reshape(-1, *weights.shape[1:])


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _rows_in_float32(weights: Array, start: Array, size: int, parts: int) -> Float[Array, "..."]:
    # XLA on CPU has no bfloat16 slice: it converts the whole tensor to float32 ahead of the loop.
    # Slicing the bits avoids that, and the barrier keeps it from copying all the bits instead.
    weights, start = jax.lax.optimization_barrier((weights, start))
    bits = _rows(jax.lax.bitcast_convert_type(weights, jnp.uint16), start, size, parts)
    return jax.lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)


@_rows_in_float32.defjvp
def _rows_in_float32_jvp(
    size: int, parts: int, primals: tuple[Array, Array], tangents: tuple[Array, object]
) -> tuple[Array, Array]:
    """A bit cast alone would make the weights' gradient zero."""
    return _rows_in_float32(*primals, size, parts), _rows(tangents[0], primals[1], size, parts).astype(
        jnp.float32
    )
