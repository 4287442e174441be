"""Causal self-attention. MHA, GQA and MQA differ in the number of KV heads; `latent.py` has the third way."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ..config import ModelConfig
from ..devices.backend import Kernels
from ..layers import Initialiser, Linear, Norm, contract, soft_cap
from ..layout import Layout
from ..sites import Tap
from .fused_attention import fused_attention
from .latent import Compression
from .rotary import rotate


def gate_values(logits: Float[Array, "*shape"], strength: float) -> Float[Array, "*shape"]:
    """Qiu et al.'s (2025) output gate at a strength of 1, and exactly 1 at a strength of 0."""
    return 1 - strength + strength * jax.nn.sigmoid(logits)


class Attention(nnx.Module):
    AXES: ClassVar = {
        "q": ("heads", "width"),
        "gate": ("heads", "width"),
        "k": ("kv_heads", "width"),
        "v": ("kv_heads", "width"),
        "output": ("width", "heads"),
    }
    kernels = Kernels()

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        self.config = config
        settings = config.layer(layer)
        self.window, self.scale, self.rotary = settings.window, settings.score_scale, settings.rotary

        q_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
        output_width = config.heads * config.value_size
        if latent := config.latent:
            self.q = Linear(latent.query_rank or config.width, q_width, init)
            self.k = Linear(latent.kv_rank, q_width - config.heads * latent.shared_key_size, init)
            self.v = Linear(latent.kv_rank, output_width, init)
        else:
            self.q = Linear(config.width, q_width, init, bias=config.qkv_bias)
            self.k = Linear(config.width, kv_width, init, bias=config.qkv_bias)
            self.v = Linear(config.width, kv_width, init, bias=config.qkv_bias)
        self.compression = Compression(config, latent, self.rotary, init) if latent else None
        self.output = Linear(output_width, config.width, init, bias=config.output_bias)
        self.sinks = init.constant(0, config.heads) if config.attention_sinks else None
        gates = config.heads if config.attention_gate == "head" else output_width
        self.gate = Linear(config.width, gates, init, bias=config.qkv_bias) if config.attention_gate else None
        by_head = config.qk_norm == "head"
        self.q_norm = Norm(config.head_size if by_head else q_width, config, init) if config.qk_norm else None
        self.k_norm = (
            Norm(config.head_size if by_head else kv_width, config, init) if config.qk_norm else None
        )

    def __call__(
        self, x: Float[Array, "batch position width"], layout: Layout, tap: Tap
    ) -> Float[Array, "batch position width"]:
        config = self.config
        x = tap("attention_input", x)
        if self.compression is not None:
            q, k, v = self.compression(x, (self.q, self.k, self.v), layout, tap)
        else:
            q, k = self._heads(self.q(x), self.q_norm), self._heads(self.k(x), self.k_norm)
            if self.rotary:
                q, k = (rotate(each, layout, self.rotary, config.rotary_size) for each in (q, k))
            v = self._heads(self.v(x), None)
        q, k, v = tap("q", q), tap("k", k), tap("v", v)

        heads = self._attend(q, k, v, layout, tap)
        if self.gate is not None:
            logits = self.gate(x).reshape(*x.shape[:2], config.heads, -1)
            heads = heads * tap("gate", gate_values(logits, config.gate_strength))
        heads = tap("head_output", heads)
        return tap("attention_output", self.output(heads.reshape(*heads.shape[:2], -1)))

    def _attend(
        self, q: Array, k: Array, v: Array, layout: Layout, tap: Tap
    ) -> Float[Array, "batch position head size"]:
        # b: batch, g: KV head, q: its query heads' positions end to end, k: key position, s: head size.
        # With the axes in this order, XLA transposes nothing as large as the pattern.
        config, (batch, length), visible = self.config, q.shape[:2], layout.visible(self.window)
        by_group = (batch, config.kv_heads, config.kv_ratio * length, -1)
        by_head = (batch, config.heads, length, -1)
        queries = self.scale * q.swapaxes(1, 2).reshape(by_group)
        raw = contract("bgqs,bgks->bgqk", queries, k.swapaxes(1, 2)).reshape(by_head)
        capped = soft_cap(tap("uncapped_scores", raw), config.score_cap) if config.score_cap else raw
        scores = tap("scores", capped)
        weights = self._softmax(jnp.where(visible[:, None], scores, -jnp.inf), tap)
        pattern = tap("pattern", weights)
        # A fused kernel knows no edits, caps or sinks. With one, the compiler drops the pattern above,
        # unless it was captured.
        is_plain = scores is raw and pattern is weights and self.sinks is None and not config.latent
        if is_plain and (heads := fused_attention(q, k, v, visible, self.scale, self.kernels)) is not None:
            return heads
        heads = contract("bgqk,bgks->bgqs", pattern.reshape(by_group), v.swapaxes(1, 2))
        return heads.reshape(by_head).swapaxes(1, 2)

    def _softmax(
        self, scores: Float[Array, "batch head position key"], tap: Tap
    ) -> Float[Array, "batch head position key"]:
        """A sink is one more key, whose value is 0. Its weight is left out, so the rest sum to under 1."""
        if self.sinks is None:
            return jax.nn.softmax(scores)
        batch, heads, length, _ = scores.shape
        sinks = tap(
            "sink_scores", jnp.broadcast_to(self.sinks[...].astype(scores.dtype), (batch, length, heads))
        )
        return jax.nn.softmax(jnp.concatenate([scores, sinks.swapaxes(1, 2)[..., None]], axis=-1))[..., :-1]

    def _heads(
        self, x: Float[Array, "batch position projection"], norm: Norm | None
    ) -> Float[Array, "batch position head size"]:
        shape = (*x.shape[:2], -1, self.config.head_size)
        if norm is not None:
            x = norm(x.reshape(shape) if self.config.qk_norm == "head" else x)
        if self.config.clip_qkv is not None:
            x = jnp.clip(x, -self.config.clip_qkv, self.config.clip_qkv)
        return x.reshape(shape)
