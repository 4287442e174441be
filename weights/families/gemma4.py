"""Gemma 4's text model. Its layers differ in size, may use keys as values, and may share across layers."""

import re
from dataclasses import replace
from functools import partial

from ...models.config import Experts, ModelConfig
from ...models.errors import HeadwiseError
from ..files.tensor_files import Tensors
from . import usual
from .family import Family, Stored
from .gemma import GEMMA2
from .keys import Settings
from .llama import LAYER
from .multimodal import text_settings, text_tensors
from .rope import read_by_layer_type, write_rope_by_layer_type
from .window import LAYER_TYPES

_FULL, _SLIDING = LAYER_TYPES
_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_SIZES = {"head_dim": "head_size", "num_key_value_heads": "kv_heads"}  # that may differ by layer
_BY_NAME = {
    "layer_scalar": ".layer_scale",
    "per_layer_input_gate": ".embedding_gate.gate",
    "per_layer_projection": ".embedding_gate.down",
    "post_per_layer_input_norm": ".embedding_gate.norm",
    **{f"mlp.{name}_proj": f".ffn.shared.{name}" for name in ("gate", "up", "down")},
    "router.proj": ".ffn.router",
    "router.scale": ".ffn.router_gain",
    "router.per_expert_scale": ".ffn.expert_scales",
    "experts.gate_up_proj": ".ffn.experts.gate .ffn.experts.up",
    "experts.down_proj": ".ffn.experts.down",
    "pre_feedforward_layernorm.weight": ".ffn.shared_gain",
    "pre_feedforward_layernorm_2.weight": ".ffn.routed_gain",
    "post_feedforward_layernorm_1": ".ffn.shared_norm",
    "post_feedforward_layernorm_2": ".ffn.routed_norm",
}


def _sizes(settings: Settings, kinds: list[str]) -> dict[str, tuple[int, ...]]:
    if (given := settings["per_layer_config"]) is None:
        wide = {"head_dim": settings["global_head_dim"]}
        if settings["attention_k_eq_v"] and settings["num_global_key_value_heads"]:
            wide["num_key_value_heads"] = settings["num_global_key_value_heads"]
        given = {layer: wide for layer, kind in enumerate(kinds) if kind == _FULL}
    given = {int(layer): own for layer, own in given.items()}
    if others := {key for own in given.values() for key in own} - _SIZES.keys():
        raise HeadwiseError(f"per_layer_config may set {' and '.join(_SIZES)}, not {min(others)!r:.40}")
    return {
        field: tuple(given.get(layer, {}).get(key, settings[key]) for layer in range(len(kinds)))
        for key, field in _SIZES.items()
    }


def _sources(kinds: list[str], sharing: int) -> tuple[int, ...]:
    """The last layers use the keys and values of the last other layer of their own type."""
    last = {kind: layer for layer, kind in enumerate(kinds[: max(len(kinds) - sharing, 0)])}
    if set(kinds) - last.keys():
        raise HeadwiseError("num_kv_shared_layers leaves a type of layer with no keys and values of its own")
    return tuple(min(layer, last[kind]) for layer, kind in enumerate(kinds))


def _read(settings: Settings) -> ModelConfig:
    layers, width = settings["num_hidden_layers"], settings["intermediate_size"]
    kinds = settings["layer_types"] or [_SLIDING if (at + 1) % 6 else _FULL for at in range(layers)]
    kinds = [*kinds[:-1], _FULL]  # as transformers has it
    size = settings["hidden_size_per_layer_input"]
    if size and settings["vocab_size_per_layer_input"] != settings["vocab_size"]:
        raise HeadwiseError("vocab_size_per_layer_input must equal vocab_size")
    fixed = {"norm_placement": "both", "qk_norm": "head", "value_norm": True, "attention_scale": 1.0}
    read = partial(usual.read, **fixed, layer_scales=True, embedding_scale=settings["hidden_size"] ** 0.5)
    plain = {"layer_types": kinds, "num_experts": 0, "rope_parameters": settings["rope_parameters"] or _ROPES}
    config = read_by_layer_type(read, {**settings, **plain}, _ROPES[_SLIDING]["rope_theta"])
    sources, experts = _sources(kinds, settings["num_kv_shared_layers"]), None
    is_wide = [settings["use_double_wide_mlp"] and source != layer for layer, source in enumerate(sources)]
    if settings["enable_moe_block"]:
        if any(is_wide):
            raise HeadwiseError("use_double_wide_mlp cannot be combined with enable_moe_block")
        counts = {"count": settings["num_experts"], "top_k": settings["top_k_experts"], "shared_width": width}
        options: Settings = {"renormalise": True, "shared_gated": False, "own_norms": True}
        experts = Experts(**counts, width=settings["moe_intermediate_size"], **options)
    return replace(
        config,
        **_sizes(settings, kinds),
        ffn_width=tuple(width * (1 + each) for each in is_wide),
        keys_as_values=tuple(settings["attention_k_eq_v"] and kind == _FULL for kind in kinds),
        kv_from=sources,
        layer_embedding=size or None,
        experts=experts,
    )


def _write(config: ModelConfig) -> Settings:
    first, last, experts = config.layer(0), config.layer(config.layers - 1), config.experts
    by_layer = {
        str(layer): {key: getattr(own, field) for key, field in _SIZES.items()}
        for layer, own in enumerate(config.each_layer)
        if (own.head_size, own.kv_heads) != (first.head_size, first.kv_heads)
    }
    return {
        **usual.write(config, needs_window=True),
        **write_rope_by_layer_type(config),
        "intermediate_size": experts.shared_width if experts else first.ffn_width,
        "per_layer_config": by_layer,
        "attention_k_eq_v": last.keys_as_values,
        "num_kv_shared_layers": sum(source != layer for layer, source in enumerate(config.kv_from)),
        "use_double_wide_mlp": last.ffn_width != first.ffn_width,
        "hidden_size_per_layer_input": config.layer_embedding or 0,
        "vocab_size_per_layer_input": config.vocab_size,
        "enable_moe_block": experts is not None,
        "top_k_experts": experts and experts.top_k,
    }


def _used_tensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Files may hold maps for keys and values in the layers that use another's, which nothing reads."""
    readers = "|".join(str(layer) for layer, source in enumerate(config.kv_from) if source != layer)
    unused = rf"layers\.({readers})\.self_attn\.[kv]_(proj|norm)\."
    return {name: read for name, read in text_tensors(tensors, config).items() if not re.search(unused, name)}


_GEMMA2_ONLY = ("query_pre_attn_scalar", "attn_logit_softcapping")

GEMMA4 = Family(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    defaults={
        **{key: value for key, value in GEMMA2.defaults.items() if key not in _GEMMA2_ONLY},
        "vocab_size": 262144,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_theta": 1e6,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        **dict.fromkeys(("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False),
        **dict.fromkeys(("final_logit_softcapping", "num_global_key_value_heads", "per_layer_config")),
        **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    },
    read=_read,
    write=_write,
    tensors=(
        *GEMMA2.tensors,
        *(Stored(f"{LAYER}.{name}", parts) for name, parts in _BY_NAME.items()),
        Stored("model.embed_tokens_per_layer.weight", "embedding.by_layer.tokens"),
        Stored("model.per_layer_model_projection", "embedding.by_layer.project"),
        Stored("model.per_layer_projection_norm", "embedding.by_layer.norm"),
    ),
    prepare=_used_tensors,
    part_of=("gemma4", partial(text_settings, tie_word_embeddings=True)),
)
