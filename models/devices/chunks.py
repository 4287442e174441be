"""Cuts a long axis into blocks, for a compiled loop that holds one block's intermediates at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

# For a loop's body: a gradient computes its intermediates again, and does not store every step's.
recomputed = partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]


def in_blocks(values: Array, most: int, axis: int = 1) -> Array:
    """Cuts an axis into equal blocks of at most `most`, which go in front.

    Copies of its first entry fill up the first block, where a query has the fewest keys.
    """
    length = values.shape[axis]
    count = -(-length // most)
    size = min(-(-length // (8 * count)) * 8, most)
    extra = [(count * size - length if each == axis else 0, 0) for each in range(values.ndim)]
    filled = jnp.pad(values, extra, mode="edge")
    return jnp.moveaxis(filled.reshape(*values.shape[:axis], count, size, *values.shape[axis + 1 :]), axis, 0)


def joined(blocks: Array, length: int, axis: int = 1) -> Array:
    """The inverse of `in_blocks`."""
    values = jnp.moveaxis(blocks, 0, axis)
    values = values.reshape(*values.shape[:axis], -1, *values.shape[axis + 2 :])
    return jax.lax.slice_in_dim(values, -length, None, axis=axis)
