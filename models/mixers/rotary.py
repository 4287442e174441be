"""Rotary positions (Su et al. 2021) with linear, Llama 3, YaRN (Peng et al. 2023) or LongRoPE scaling."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..config import Rotary
from ..layout import Layout


def frequencies(rotary: Rotary, size: int, length: int = 0) -> Float[np.ndarray, " pair"]:
    """Radians per position for each pair of channels, in float64. LongRoPE's depend on a text's `length`."""
    pairs = np.arange(size // 2)
    plain = rotary.theta ** (-2.0 * pairs / size) * (pairs < int(rotary.turning * size // 2))
    context = rotary.original_context or 0
    match rotary.scaling:
        case "none":
            return plain
        case "longrope":
            return plain / np.array(rotary.long_factors if length > context else rotary.short_factors)
        case "linear":
            slowed = 1.0
        case "llama3":
            slowed = (rotary.fast_turns - context * plain / (2 * np.pi)) / (
                rotary.fast_turns - rotary.slow_turns
            )
        case "yarn":
            first, last = (
                size * np.log(context / (2 * np.pi * turns)) / (2 * np.log(rotary.theta))
                for turns in (rotary.fast_turns, rotary.slow_turns)
            )
            if rotary.round_bands:
                first, last = np.floor(first), np.ceil(last)
            first, last = max(first, 0), min(last, size - 1)
            slowed = (pairs - first) / (last - first or 1e-3)
    slowed = np.clip(slowed, 0, 1)
    return plain * (1 - slowed + slowed / rotary.factor)


def rotate(
    x: Float[Array, "batch position head size"],
    layout: Layout,
    rotary: Rotary,
    size: int,
) -> Float[Array, "batch position head size"]:
    """Turns the first `size` channels, pairing channel i with channel i + size / 2."""
    # A float32 angle is off by 1e-4 at position 2,000, so the table is made in float64 on the host.
    slots, rows = layout.reach, layout.positions
    angles = np.outer(np.arange(slots), frequencies(rotary, size))
    if (longest := rotary.longest_short_text) and slots > longest:
        angles = np.concatenate([angles, np.outer(np.arange(slots), frequencies(rotary, size, slots))])
        rows = rows + slots * (layout.text_lengths > longest)
    cos, sin = (
        jnp.asarray(rotary.amplitude * wave(angles), x.dtype)[rows][:, :, None] for wave in (np.cos, np.sin)
    )
    return turn(x, cos, sin)


def turn(x: Float[Array, "batch position head size"], cos: Array, sin: Array) -> Float[Array, "..."]:
    """Turns as many pairs of channels as `cos` and `sin` have angles."""
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def outgrown_rotation(longest: int) -> str:
    """The cause for an error where work on a short text cannot be reused for a long one."""
    return f"with longrope, a text of more than {longest:,} tokens has all its tokens turned by other angles"
