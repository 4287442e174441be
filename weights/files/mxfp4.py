"""Expands MXFP4 weights: blocks of 32 four-bit numbers, each block with a power of two as its scale."""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from ...models.errors import HeadwiseError
from .tensor_files import PACKED_SUFFIXES, Tensors

DTYPE = "bfloat16"  # it holds every such number exactly
_EXPONENT_BIAS = 127
_NUMBERS = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_PAIRS = _NUMBERS[np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1)]  # a byte's low half is first


def with_blocks_expanded(tensors: Tensors) -> Tensors:
    """Puts a tensor `NAME` in the place of each `NAME_blocks` and `NAME_scales`."""
    expanded = dict(tensors)
    for name in {each.removesuffix(PACKED_SUFFIXES[0]) for each in tensors}:
        parts = [name + suffix for suffix in PACKED_SUFFIXES]
        if all(part in tensors for part in parts):
            expanded[name] = partial(_expanded, name, *map(expanded.pop, parts))
    return expanded


def _expanded(
    name: str, read_blocks: Callable[[], np.ndarray], read_scales: Callable[[], np.ndarray]
) -> np.ndarray:
    """Returns [expert, inputs, outputs], as an unquantised checkpoint stores it."""
    blocks, scales = read_blocks(), read_scales()
    if (
        blocks.shape != (*scales.shape, 16)
        or scales.ndim != 3
        or {blocks.dtype.name, scales.dtype.name} != {"uint8"}
    ):
        raise HeadwiseError(
            f"{name} is not in MXFP4: its blocks are {blocks.shape}, and its scales {scales.shape}"
        )
    weights = np.empty((*scales.shape[:2], 32 * scales.shape[2]), DTYPE)
    for expert, of_expert in enumerate(weights):  # one at a time, since float32 takes twice the memory
        exponents = scales[expert, ..., None, None].astype(np.int32) - _EXPONENT_BIAS
        of_expert[:] = np.ldexp(_PAIRS[blocks[expert]], exponents).reshape(of_expert.shape)
    return weights.swapaxes(1, 2)
