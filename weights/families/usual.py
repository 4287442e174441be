"""The translation of every key that means the same in all families that have it.

A family's `defaults` choose among them: it is read from no other key, and no other key is exported.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...models.config import Experts, ModelConfig
from .keys import Settings, read_keys, write_keys
from .rope import ROPE_DEFAULTS, read_rope, write_rope
from .window import with_window, write_window

# What GPT-2 and its early successors share.
LIKE_GPT2 = {"norm": "layer", "gated_ffn": False, "ffn_bias": True, "qkv_bias": True, "output_bias": True}


def read(settings: Settings, slides: Callable[[int], bool] = lambda _: True, /, **fixed: Any) -> ModelConfig:
    """`fixed` are fields that no key gives. `slides` says which layers have the window, if no key does."""
    rotary = read_rope(settings) if "rope_theta" in settings else None
    config = with_window(ModelConfig(**fixed | read_keys(settings), rotary=rotary), settings, slides)
    count = settings.get("num_experts", settings.get("num_local_experts", 0))
    step, listed = settings.get("decoder_sparse_step", 1), settings.get("mlp_only_layers") or ()
    dense = tuple(layer for layer in range(config.layers) if layer in listed or (layer + 1) % step)
    if count == 0 or len(dense) == config.layers:
        return config
    experts = Experts(
        count=count,
        top_k=settings["num_experts_per_tok"],
        width=settings.get("moe_intermediate_size", config.layer(0).ffn_width),
        renormalise=settings.get("norm_topk_prob", True),
        shared_width=settings.get("shared_expert_intermediate_size"),
        dense_layers=dense,
    )
    return replace(config, experts=experts)


def without_positions(settings: Settings) -> Settings:
    """The settings of a model whose layers get no positions at all."""
    return {**settings, **ROPE_DEFAULTS, "partial_rotary_factor": 0.0}


def write(config: ModelConfig, *, needs_window: bool = False) -> dict[str, Any]:
    """A family that `needs_window` in transformers gets one that no layer uses, if the model has none."""
    settings = {**write_keys(config), **write_rope(config), **write_window(config, needs_window)}
    if (experts := config.experts) is None:
        return settings
    return settings | {
        "num_experts": experts.count,
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "intermediate_size": config.layer(0).ffn_width if experts.dense_layers else experts.width,
        "moe_intermediate_size": experts.width,
        "shared_expert_intermediate_size": experts.shared_width,
        "norm_topk_prob": experts.renormalise,
        "mlp_only_layers": list(experts.dense_layers),
    }
