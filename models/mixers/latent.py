"""The queries, keys and values of multi-head latent attention (DeepSeek-AI 2024)."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ..config import Latent, LayerConfig, ModelConfig
from ..layers import Initialiser, Linear, Norm
from ..layout import Layout
from .mixer import Site, Tap
from .rotary import rotate

LATENT_SITES = {
    "query_latent": Site("position query_rank", lambda _, layer: layer.latent and layer.latent.query_rank),
    "kv_latent": Site("position kv_rank", lambda _, layer: layer.latent),
    "shared_key": Site("position shared_key_size", lambda _, layer: layer.latent),
}


class Compression(nnx.Module):
    """Makes the short vectors from which the attention's `q`, `k` and `v` then make every head's."""

    def __init__(self, config: ModelConfig, layer: LayerConfig, latent: Latent, init: Initialiser) -> None:
        self.heads, self.settings, self.rotary = layer.heads, latent, layer.rotary
        for_norms, rank = replace(config, norm_eps=latent.norm_eps), latent.query_rank
        self.query = Linear(config.width, rank, init, bias=config.qkv_bias) if rank else None
        self.query_norm = Norm(rank, for_norms, init) if rank else None
        self.kv = Linear(config.width, latent.kv_rank, init, bias=config.qkv_bias)
        self.kv_norm = Norm(latent.kv_rank, for_norms, init)
        self.shared_key = Linear(config.width, latent.shared_key_size, init, bias=config.qkv_bias)

    def __call__(
        self, x: Float[Array, "batch position width"], maps: tuple[Any, ...], layout: Layout, tap: Tap
    ) -> tuple[Array, Array, Array]:
        """In queries and keys, the rotated channels come first, as they do in every other model."""

        def by_head(linear: Linear, source: Array) -> Array:
            return linear(source).reshape(*source.shape[:2], self.heads, -1)

        for_queries = x
        if self.query is not None and self.query_norm is not None:
            for_queries = tap("query_latent", self.query_norm(self.query(x)))
        # With a cache, these two taps return the values of every token so far.
        latent = tap("kv_latent", self.kv_norm(self.kv(x)))
        shared = tap("shared_key", self._rotated(self.shared_key(x)[:, :, None], layout)[:, :, 0])

        q, k, v = map(by_head, maps, (for_queries, latent, latent))
        q = jnp.concatenate([self._rotated(q[..., k.shape[-1] :], layout), q[..., : k.shape[-1]]], axis=-1)
        return q, jnp.concatenate([jnp.repeat(shared[:, :, None], self.heads, axis=2), k], axis=-1), v

    def _rotated(self, x: Array, layout: Layout) -> Array:
        if self.rotary is None:
            return x
        if self.settings.interleaved:
            x = jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)
        return rotate(x, layout, self.rotary, x.shape[-1])
