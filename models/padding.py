"""Pads a call's tokens to one of a few lengths, and crops its arrays back to the text's own shape.

On a device, each new shape of a slice would be compiled and then kept. So a CPU's arrays are cut by NumPy.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from .devices.backend import backend

CHEAP_TOKENS = 64  # a layer takes about as long for fewer, since it has its weights to read
_LEAST_STEP, _LONG = 16, 1024


def padded_length(length: int, batch: int = 1, *, cheap: int = CHEAP_TOKENS) -> int:
    """For one text: 64, 128, 192, 256, 384, 512, 768, 1,024, and then eight lengths in each doubling."""
    power = 1 << (length - 1).bit_length()
    step = max(power // (4 if length <= _LONG else 16), cheap >> (batch - 1).bit_length(), _LEAST_STEP)
    return -(-length // step) * step


def _is_on_host(value: Array) -> bool:
    return not isinstance(value, Tracer) and backend().is_cpu and len(value.sharding.device_set) == 1


def _region(value: Array, axes: Sequence[int], length: int) -> tuple[slice, ...]:
    return tuple(slice(length if axis in axes else None) for axis in range(value.ndim))


def cropped(value: Array, axes: Sequence[int], length: int) -> Array:
    """The first `length` entries along each of the `axes`."""
    if all(value.shape[axis] == length for axis in axes):
        return value
    region = _region(value, axes, length)
    return jax.device_put(np.asarray(value)[region]) if _is_on_host(value) else value[region]


def uncropped(part: Array, whole: Array) -> Array:
    """`whole`, with `part` in the place from which it was cropped."""
    if part.shape == whole.shape:
        return part
    region = tuple(map(slice, part.shape))
    if not (_is_on_host(part) and _is_on_host(whole)):
        return whole.at[region].set(part)
    joined = np.array(whole)
    joined[region] = np.asarray(part)
    return jax.device_put(joined)


def stacked(values: Sequence[Array], axes: Sequence[int], length: int) -> Array:
    """Arrays of one shape, `cropped` and stacked."""
    region = _region(values[0], axes, length)
    if all(map(_is_on_host, values)):
        return jax.device_put(np.stack([np.asarray(each)[region] for each in values]))
    return jnp.stack([each[region] for each in values])
