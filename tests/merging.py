"""Models whose KV heads are copies of one another in disguise, built without the code that merges them."""

from dataclasses import replace

import jax
import numpy as np
from scipy.stats import ortho_group
from tiny import randomised

from headwise.models.decoder import parameter_values, with_parameters


def _disguise(config, rng, part):
    """A random orthogonal map of a head's channels that the architecture lets its readers undo."""
    size, pairs = config.head_size, config.layer(0).rotary_size // 2 if part == "k" else 0
    if (
        config.clip_qkv
        or (part == "k" and config.qk_norm)
        or (part == "v" and config.attention_gate == "element")
    ):
        signs = rng.choice([-1.0, 1.0], size)
        signs[pairs : 2 * pairs] = signs[:pairs]
        return np.diag(signs)
    matrix = np.eye(size)
    if size - 2 * pairs > 1:
        matrix[2 * pairs :, 2 * pairs :] = ortho_group.rvs(size - 2 * pairs, random_state=rng)
    for pair, angle in enumerate(rng.uniform(0, 2 * np.pi, pairs)):
        at = np.ix_([pair, pair + pairs], [pair, pair + pairs])
        matrix[at] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    return matrix


def with_rotated_copies(config, sources):
    """A random model with a KV head for each query head. Head i is a rotated copy of head `sources[i]`."""
    config, rng = replace(config, kv_heads=config.heads), np.random.default_rng(0)
    values = {name: np.array(value) for name, value in parameter_values(randomised(config)).items()}
    for layer in range(config.layers):
        for part in "kv":
            maps = np.array([_disguise(config, rng, part) for _ in sources])
            for name in {f"blocks.{layer}.attention.{part}.{kind}" for kind in ("weight", "bias")} & set(
                values
            ):
                heads = values[name].reshape(config.heads, config.head_size, -1)
                heads[:] = maps @ heads[sources]
        if config.qk_norm == "projection":
            gains = values[f"blocks.{layer}.attention.k_norm.weight"].reshape(config.heads, -1)
            gains[:] = gains[sources]
    return with_parameters(config, jax.device_put(values))
