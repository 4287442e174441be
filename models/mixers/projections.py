"""Where attention's keys and values come from: a map for each, one map for both, or an earlier layer."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..config import LayerConfig
from ..layers import Norm, unit_rms
from ..layout import Layout
from ..stream import EARLIER_KEYS, EARLIER_VALUES
from .mixer import Tap
from .rotary import rotate

if TYPE_CHECKING:
    from .attention import Attention

Heads = Array  # [batch, position, head or KV head, size]


def is_cached_once(layer: LayerConfig) -> bool:
    """Whether a cache holds one array for keys and values. Gemma 4, which norms its values, holds both."""
    return layer.keys_as_values and not layer.has_value_norm and layer.sharing.reads is None


def queries_keys_values(
    attention: "Attention", x: Float[Array, "batch position width"], layout: Layout, tap: Tap
) -> tuple[Heads, Heads, Heads]:
    """Each has passed its tap. With a cache, the keys and values are those of every token so far."""
    own, config = attention.layer_config, attention.config

    def by_head(projected: Array, norm: Norm | None) -> Heads:
        shape = (*projected.shape[:2], -1, own.head_size)
        if norm is not None:
            projected = norm(projected.reshape(shape) if config.qk_norm == "head" else projected)
        if config.clip_qkv is not None:
            projected = jnp.clip(projected, -config.clip_qkv, config.clip_qkv)
        return projected.reshape(shape)

    def turned(heads: Heads) -> Heads:
        places = layout if heads.shape[1] == x.shape[1] else layout.keys
        return rotate(heads, places, attention.rotary, own.rotary_size) if attention.rotary else heads

    q = tap("q", turned(by_head(attention.q(x), attention.q_norm)))
    if attention.k is None:
        return q, tap(EARLIER_KEYS, q), tap(EARLIER_VALUES, q)  # the layer puts them in the place of `q`
    keys = attention.k(x)
    if is_cached_once(own):
        keys = tap("key_value", keys.reshape(*x.shape[:2], own.kv_heads, -1))
        keys = keys.reshape(*keys.shape[:2], -1)
    k, v = (
        turned(by_head(keys, attention.k_norm)),
        by_head(keys if attention.v is None else attention.v(x), None),
    )
    return q, tap("k", k), tap("v", unit_rms(v, config.norm_eps) if own.has_value_norm else v)
