"""Causal self-attention. MHA, GQA and MQA differ in the number of KV heads; `latent.py` has the third way."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..config import LayerConfig, ModelConfig
from ..devices.backend import Kernels
from ..layers import Initialiser, Linear, Norm
from ..layout import Layout
from .fused_attention import fused_attention
from .latent import LATENT_SITES, Compression
from .mixer import DecodingState, Mixer, Shortcuts, Site, Tap
from .rotary import rotate
from .scoring import Scoring, attend_in_blocks, needs_blocks, weighted_values

SCORING_SITES = ("q", "k", "sink_scores")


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
        "sink_scores": Site("position head", lambda config, _: config.attention_sinks),
        "uncapped_scores": Site("head position key", lambda config, _: config.score_cap),
        "scores": Site("head position key"),
        "pattern": Site("head position key"),
        "gate": Site("position head gate", lambda config, _: config.attention_gate),
    }
    SHORTCUTS: ClassVar = Shortcuts(
        packed=True, bos=True, prefixes=True, tails=True, in_order=True, lanes=True
    )
    kernels = Kernels()
    # Outside `jit`, no compiler drops the pattern. A caller whose tap has no use for it turns this off.
    taps_pairs = True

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
        sites, v = {"q": tap("q", q), "k": tap("k", k)}, tap("v", v)
        if self.sinks is not None:
            sinks = jnp.broadcast_to(self.sinks[...].astype(q.dtype), q.shape[:3])
            sites["sink_scores"] = tap("sink_scores", sinks)

        heads = self._attend(self.scoring(sites, layout), v, tap)
        if self.gate is not None:
            logits = self.gate(x).reshape(*x.shape[:2], own.heads, -1)
            heads = heads * tap("gate", gate_values(logits, self.config.gate_strength))
        return heads

    def scoring(self, sites: Mapping[str, Array], layout: Layout) -> Scoring:
        """From the values at `SCORING_SITES`."""
        q, k, sinks = sites["q"], sites["k"], sites.get("sink_scores")
        return Scoring(q, k, sinks, layout, self.scale, self.config.score_cap, self.window)

    def _attend(self, scoring: Scoring, v: Array, tap: Tap) -> Float[Array, "batch position head size"]:
        if not self.taps_pairs:
            return attend_in_blocks(scoring, v)
        edited = []

        def noting_edits(site: str, value: Array) -> Array:
            edited.append((tapped := tap(site, value)) is not value)
            return tapped

        # Unless it is edited, captured or used below, the compiler drops this pattern.
        pattern, (q, k, *_) = scoring.pattern(noting_edits), scoring
        if not any(edited):
            if needs_blocks(q.shape[1], k.shape[1]):
                return attend_in_blocks(scoring, v)
            if scoring.cap is None and scoring.sinks is None and not self.layer_config.latent:
                visible = scoring.layout.visible(self.window)
                if (heads := fused_attention(q, k, v, visible, self.scale, self.kernels)) is not None:
                    return heads
        return weighted_values(pattern, v.swapaxes(1, 2)).swapaxes(1, 2)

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
