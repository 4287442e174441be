"""DeepSeek-V2 and V3: latent attention, and experts in groups. V3 adds sigmoid scores and a choice bias."""

import re
from dataclasses import replace

from ...models.config import Experts, Latent, ModelConfig
from ...models.errors import HeadwiseError
from ..files.tensor_files import Tensors
from . import llama, usual
from .family import Family, Stored
from .keys import Settings
from .mixture import EXPERT_TENSORS
from .rope import rope_settings, yarn_growth

_ATTENTION, _SHARED = f"{llama.LAYER}.self_attn", f"{llama.LAYER}.mlp.shared_experts"
_DEFAULTS = {
    **{key: value for key, value in llama.DEFAULTS.items() if key != "head_dim"},
    "attention_bias": False,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_layer_freq": 1,
}


def _growth(config: ModelConfig) -> float:
    """A context that was stretched sharpens the scores by (1 + this · mscale_all_dim)²."""
    return yarn_growth(config.rotary.factor if config.rotary else 1)


def _read_attention(settings: Settings) -> ModelConfig:
    latent = Latent(
        kv_rank=settings["kv_lora_rank"],
        shared_key_size=settings["qk_rope_head_dim"],
        value_size=settings["v_head_dim"],
        query_rank=settings["q_lora_rank"],
        interleaved=bool(settings.get("rope_interleave", True)),
    )
    config = usual.read({**settings, "head_dim": settings["qk_nope_head_dim"] + latent.shared_key_size})
    sharpening = 1 + _growth(config) * (rope_settings(settings).get("mscale_all_dim") or 0)
    return replace(config, latent=latent, attention_scale=config.layer(0).score_scale * sharpening**2)


def _read(settings: Settings, is_grouped: bool, **routing: object) -> ModelConfig:
    config = _read_attention(settings)
    if (dense := settings["first_k_dense_replace"]) >= config.layers:
        return config
    if is_grouped:
        routing |= {"groups": settings["n_group"], "top_groups": settings["topk_group"]}
    experts = Experts(
        count=settings["n_routed_experts"],
        # Where a config does not say, transformers has no default and cannot run it.
        top_k=settings["num_experts_per_tok"] or 0,
        width=settings["moe_intermediate_size"],
        shared_width=settings["moe_intermediate_size"] * settings["n_shared_experts"],
        shared_gated=False,
        dense_layers=tuple(range(dense)),
        scale=settings["routed_scaling_factor"],
        **routing,  # pyright: ignore[reportArgumentType]
    )
    return replace(config, experts=experts)


def _require(settings: Settings, **allowed: tuple[object, ...]) -> None:
    """transformers ignores other values of these keys, and the checkpoints' own code does not."""
    for key, values in allowed.items():
        if settings[key] not in values:
            raise HeadwiseError(f"{key} must be {' or '.join(map(repr, values))}, not {settings[key]!r:.40}")


def _read_v2(settings: Settings) -> ModelConfig:
    _require(settings, moe_layer_freq=(1,), scoring_func=("softmax",), norm_topk_prob=(False, None))
    _require(settings, topk_method=("greedy", "group_limited_greedy"))
    return _read(settings, settings["topk_method"] != "greedy")


def _read_v3(settings: Settings) -> ModelConfig:
    _require(settings, moe_layer_freq=(1,), scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    renormalise = bool(settings["norm_topk_prob"])
    return _read(settings, True, scoring="sigmoid", choice_bias=True, group_top_k=2, renormalise=renormalise)


def _write(config: ModelConfig) -> Settings:
    settings, own = usual.write(config), config.layer(0)
    settings["first_k_dense_replace"] = config.layers
    if latent := config.latent:
        settings |= {
            "kv_lora_rank": latent.kv_rank,
            "q_lora_rank": latent.query_rank,
            "qk_nope_head_dim": own.head_size - latent.shared_key_size,
            "qk_rope_head_dim": latent.shared_key_size,
            "v_head_dim": own.value_size,
            "rope_interleave": latent.interleaved,
        }
    if settings["rope_scaling"] and (growth := _growth(config)):
        sharpening = abs(own.score_scale * own.head_size**0.5) ** 0.5
        settings["rope_scaling"] |= {"mscale_all_dim": round((sharpening - 1) / growth, 13)}
    if experts := config.experts:
        settings |= {
            "intermediate_size": own.ffn_width,
            "first_k_dense_replace": len(experts.dense_layers),
            "n_routed_experts": experts.count,
            "n_shared_experts": (experts.shared_width or 0) // experts.width,
            "routed_scaling_factor": experts.scale,
            "n_group": experts.groups,
            "topk_group": experts.top_groups,
            "topk_method": "noaux_tc" if experts.choice_bias else "group_limited_greedy",
        }
    return settings


def _without_prediction_layers(tensors: Tensors, config: ModelConfig) -> Tensors:
    """V3 was also trained to predict further ahead, by layers after the last, which no logit depends on."""
    extra = {
        match[0]
        for name in tensors
        if (match := re.match(r"model\.layers\.(\d+)\.(?=eh_proj)", name)) and int(match[1]) >= config.layers
    }
    return {name: read for name, read in tensors.items() if not name.startswith(tuple(extra))}


DEEPSEEK_V2 = Family(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    defaults={
        **_DEFAULTS,
        "vocab_size": 102400,
        "mlp_bias": False,
        "first_k_dense_replace": 0,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": None,
        "moe_intermediate_size": 1407,
        "routed_scaling_factor": 1.0,
        "scoring_func": "softmax",
        "norm_topk_prob": False,
        "topk_method": "greedy",
        "n_group": None,
        "topk_group": None,
    },
    aliases=(("num_experts", "n_routed_experts"),),
    read=_read_v2,
    write=_write,
    heads_divide_width=True,
    tensors=(
        Stored(f"{_ATTENTION}.q_a_proj", ".attention.compression.query"),
        Stored(f"{_ATTENTION}.q_a_layernorm", ".attention.compression.query_norm"),
        Stored(f"{_ATTENTION}.q_b_proj", ".attention.q", only_if=lambda c: c.latent and c.latent.query_rank),
        Stored(
            f"{_ATTENTION}.kv_a_proj_with_mqa", ".attention.compression.kv .attention.compression.shared_key"
        ),
        Stored(f"{_ATTENTION}.kv_a_layernorm", ".attention.compression.kv_norm"),
        Stored(f"{_ATTENTION}.kv_b_proj", ".attention.k .attention.v", groups="heads"),
        *llama.TENSORS,
        *EXPERT_TENSORS,
        Stored(f"{llama.LAYER}.mlp.gate.e_score_correction_bias", ".ffn.choice_bias"),
        Stored(f"{_SHARED}.gate_proj", ".ffn.shared.gate"),
        Stored(f"{_SHARED}.up_proj", ".ffn.shared.up"),
        Stored(f"{_SHARED}.down_proj", ".ffn.shared.down"),
    ),
)

DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    defaults={
        **_DEFAULTS,
        "vocab_size": 129280,
        "max_position_embeddings": 4096,
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "intermediate_size": 18432,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "topk_method": "noaux_tc",
        "n_group": 8,
        "topk_group": 4,
    },
    aliases=(("num_local_experts", "n_routed_experts"),),
    read=_read_v3,
    heads_divide_width=False,
    prepare=_without_prediction_layers,
)
