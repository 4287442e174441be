"""The combinations of settings that a `ModelConfig` refuses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .errors import HeadwiseError, parse_choice

if TYPE_CHECKING:
    from .config import LayerConfig, ModelConfig


def check_config(config: "ModelConfig", mixers: Sequence[str]) -> None:
    config._require_positive("vocab_size", "context", "width", "layers", "heads", "kv_heads", "head_size")
    config._require_positive("ffn_width", "norm_eps", "window", "embedding_width", "logit_divisor")
    config._require_positive("ffn_depth", "score_cap", "logit_cap", "layer_embedding")
    if config.ffn_depth > 1 and config.experts:
        raise HeadwiseError("an ffn_depth above 1 cannot be combined with experts")
    if not 0 <= config.gate_strength <= 1:
        raise HeadwiseError(f"gate_strength must lie between 0 and 1, not {config.gate_strength}")
    for name in config.mixers:
        parse_choice(name, "mixer", mixers)
    for layer in config.named_layers:
        config.check_layer(layer)
    _check_sources(config)
    _check_rotations(config)
    for own in dict.fromkeys(config.each_layer):
        _check_layer(config, own)


def _check_layer(config: "ModelConfig", own: "LayerConfig") -> None:
    if own.heads % own.kv_heads:
        name = "recurrent.key_heads" if own.taps else "kv_heads"
        raise HeadwiseError(f"{name} ({own.kv_heads}) must divide heads ({own.heads})")
    if config.parallel_residual and own.norm_placement == "post":
        raise HeadwiseError("a parallel residual cannot be combined with post-norm")
    if own.experts and own.experts.own_norms and own.norm_placement != "both":
        raise HeadwiseError('experts with own_norms need the norm_placement "both"')
    if own.rotary_size % 2:
        raise HeadwiseError(f"rotary positions need an even number of channels, not {own.rotary_size}")
    if own.rotary and own.rotary.longest_short_text:
        counts = {len(own.rotary.short_factors), len(own.rotary.long_factors)}
        if counts != {own.rotary_size // 2}:
            raise HeadwiseError(f"longrope needs {own.rotary_size // 2} short and as many long factors")
    if own.latent is None:
        return
    if own.kv_heads != own.heads:
        raise HeadwiseError("latent attention gives each head its own keys, so kv_heads must equal heads")
    if own.latent.shared_key_size >= own.head_size:
        raise HeadwiseError(f"shared_key_size must be less than head_size, which is {own.head_size}")
    if config.qk_norm or config.clip_qkv or (config.rotary and config.rotary.fraction != 1):
        raise HeadwiseError("latent attention cannot have qk_norm, clip_qkv or a rotary fraction")
    if config.kv_from or own.keys_as_values or config.value_norm:
        raise HeadwiseError("latent attention cannot have kv_from, keys_as_values or value_norm")


def _check_rotations(config: "ModelConfig") -> None:
    if (config.window_rotary or config.unrotated_layers) and not config.rotary:
        raise HeadwiseError("window_rotary and unrotated_layers need rotary positions")
    if config.rotary and (other := config.window_rotary):
        if not config.window:
            raise HeadwiseError("window_rotary is for the layers with a window, and there are none")
        if other.fraction != config.rotary.fraction or other.longest_short_text:
            raise HeadwiseError("window_rotary must have the same fraction as rotary, and no longrope")


def _check_sources(config: "ModelConfig") -> None:
    shared = {layer: source for layer, source in enumerate(config.kv_from) if source != layer}
    for layer, source in shared.items():
        if not 0 <= source < layer:
            raise HeadwiseError(
                f"kv_from: layer {layer} can use its own keys or an earlier layer's, not {source}"
            )
        if source in shared:
            raise HeadwiseError(
                f"kv_from: layer {layer} names layer {source}, which has no keys of its own; name "
                f"{shared[source]}"
            )
    for layer, source in shared.items():
        own, other = config.layer(layer), config.layer(source)
        if {own.mixer, other.mixer} != {"attention"}:
            raise HeadwiseError(f"kv_from: layers {source} and {layer} must both be attention to share keys")
        for name in ("kv_heads", "head_size", "rotary"):
            if getattr(own, name) != getattr(other, name):
                raise HeadwiseError(f"kv_from: layers {source} and {layer} share keys, but differ in {name}")
