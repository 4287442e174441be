"""Causal self-attention. MHA, GQA and MQA differ in the number of KV heads; `latent.py` has the third way."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..config import LayerConfig, ModelConfig
from ..devices.backend import Kernels
from ..layers import Initialiser, Linear, Norm, contract, soft_cap
from ..layout import Layout
from .fused_attention import fused_attention
from .latent import LATENT_SITES, Compression
from .mixer import DecodingState, Mixer, Shortcuts, Site, Tap
from .rotary import rotate


def gate_values(logits: Float[Array, "*shape"], strength: float) -> Float[Array, "*shape"]:
    """Qiu et al.'s (2025) output gate at a strength of 1, and exactly 1 at a strength of 0."""
    return 1 - strength + strength * jax.nn.sigmoid(logits)


class Attention(Mixer):
    AXES: ClassVar = {
        "q": ("heads", "width"),
        "gate": ("heads", "width"),
        "k": ("kv_heads", "width"),
        "v": ("kv_heads", "width"),
        "output": ("width", "heads"),
    }
    SITES: ClassVar = LATENT_SITES | {
        "q": Site("position head size"),
        "k": Site("position kv_head size"),
        "v": Site("position kv_head value_size"),
        "uncapped_scores": Site("head position key", lambda config, _: config.score_cap),
        "scores": Site("head position key"),
        "sink_scores": Site("position head", lambda config, _: config.attention_sinks),
        "pattern": Site("head position key"),
        "gate": Site("position head gate", lambda config, _: config.attention_gate),
    }
    SHORTCUTS: ClassVar = Shortcuts(
        packed=True, bos=True, prefixes=True, tails=True, in_order=True, lanes=True
    )
    kernels = Kernels()

    @staticmethod
    def axis_sizes(config: ModelConfig, layer: LayerConfig) -> dict[str, int]:
        gate = 1 if config.attention_gate == "head" else layer.value_size
        sizes = {"kv_head": layer.kv_heads, "size": layer.head_size, "gate": gate}
        if latent := layer.latent:
            sizes |= {name: getattr(latent, name) for name in ("query_rank", "kv_rank", "shared_key_size")}
        return sizes

    @staticmethod
    def decoding_state(layer: LayerConfig) -> DecodingState:
        return DecodingState(by_token=("shared_key", "kv_latent") if layer.latent else ("k", "v"))

    @staticmethod
    def mixing_flops(layer: LayerConfig, length: int) -> float:
        window = min(layer.window or length, length)
        keys = window - window * (window - 1) / (2 * length)
        return 2 * layer.heads * (layer.head_size + layer.value_size) * keys

    def __init__(self, config: ModelConfig, layer: int, init: Initialiser) -> None:
        self.config = config
        self.layer_config = own = config.layer(layer)
        self.window, self.scale, self.rotary = own.window, own.score_scale, own.rotary

        q_width, kv_width = own.heads * own.head_size, own.kv_heads * own.head_size
        output_width = own.heads * own.value_size
        if latent := own.latent:
            self.q = Linear(latent.query_rank or config.width, q_width, init)
            self.k = Linear(latent.kv_rank, q_width - own.heads * latent.shared_key_size, init)
            self.v = Linear(latent.kv_rank, output_width, init)
        else:
            self.q = Linear(config.width, q_width, init, bias=config.qkv_bias)
            self.k = Linear(config.width, kv_width, init, bias=config.qkv_bias)
            self.v = Linear(config.width, kv_width, init, bias=config.qkv_bias)
        self.compression = Compression(config, own, latent, init) if latent else None
        self.output = Linear(output_width, config.width, init, bias=config.output_bias)
        self.sinks = init.constant(0, own.heads) if config.attention_sinks else None
        gates = own.heads if config.attention_gate == "head" else output_width
        self.gate = Linear(config.width, gates, init, bias=config.qkv_bias) if config.attention_gate else None
        by_head = config.qk_norm == "head"
        self.q_norm = Norm(own.head_size if by_head else q_width, config, init) if config.qk_norm else None
        self.k_norm = Norm(own.head_size if by_head else kv_width, config, init) if config.qk_norm else None

    def mix_tokens(
        self, x: Float[Array, "batch position width"], layout: Layout, tap: Tap
    ) -> Float[Array, "batch position head size"]:
        own = self.layer_config
        if self.compression is not None:
            q, k, v = self.compression(x, (self.q, self.k, self.v), layout, tap)
        else:
            q, k = self._heads(self.q(x), self.q_norm), self._heads(self.k(x), self.k_norm)
            if self.rotary:
                q, k = (rotate(each, layout, self.rotary, own.rotary_size) for each in (q, k))
            v = self._heads(self.v(x), None)
        q, k, v = tap("q", q), tap("k", k), tap("v", v)

        heads = self._attend(q, k, v, layout, tap)
        if self.gate is not None:
            logits = self.gate(x).reshape(*x.shape[:2], own.heads, -1)
            heads = heads * tap("gate", gate_values(logits, self.config.gate_strength))
        return heads

    def _attend(
        self, q: Array, k: Array, v: Array, layout: Layout, tap: Tap
    ) -> Float[Array, "batch position head size"]:
        # b: batch, g: KV head, q: its query heads' positions end to end, k: key position, s: head size.
        # With the axes in this order, XLA transposes nothing as large as the pattern.
        config, (batch, length), visible = self.config, q.shape[:2], layout.visible(self.window)
        own = self.layer_config
        by_group = (batch, own.kv_heads, own.heads // own.kv_heads * length, -1)
        by_head = (batch, own.heads, length, -1)
        queries = self.scale * q.swapaxes(1, 2).reshape(by_group)
        raw = contract("bgqs,bgks->bgqk", queries, k.swapaxes(1, 2)).reshape(by_head)
        capped = soft_cap(tap("uncapped_scores", raw), config.score_cap) if config.score_cap else raw
        scores = tap("scores", capped)
        weights = self._softmax(jnp.where(visible[:, None], scores, -jnp.inf), tap)
        pattern = tap("pattern", weights)
        # A fused kernel knows no edits, caps or sinks. With one, the compiler drops the pattern above,
        # unless it was captured.
        is_plain = scores is raw and pattern is weights and self.sinks is None and not own.latent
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
        shape = (*x.shape[:2], -1, self.layer_config.head_size)
        if norm is not None:
            x = norm(x.reshape(shape) if self.config.qk_norm == "head" else x)
        if self.config.clip_qkv is not None:
            x = jnp.clip(x, -self.config.clip_qkv, self.config.clip_qkv)
        return x.reshape(shape)


MIXER = Attention
