"""Qwen2 has biases on q, k and v; Qwen3 norms q and k in each head. Each has a version with experts."""

from dataclasses import replace
from functools import partial

from ...models.config import ModelConfig
from . import llama, usual
from .family import Family, Stored
from .keys import Settings
from .mixture import EXPERT_TENSORS

_DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_BY_LAYER = {"max_window_layers": 28, "layer_types": None}
# Of Qiu et al.'s (2025) checkpoints. They are never exported, because transformers cannot load them.
_GATES = {
    "headwise_attn_output_gate": False,
    "elementwise_attn_output_gate": False,
    "use_qk_norm": True,
    "qkv_bias": False,
}
_SPARSE = {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def _read_dense(settings: Settings, **fixed: object) -> ModelConfig:
    return usual.read(settings, lambda layer: layer >= settings["max_window_layers"], **fixed)


def _read_qwen3(settings: Settings) -> ModelConfig:
    gate = next((kind for kind in ("head", "element") if settings[f"{kind}wise_attn_output_gate"]), None)
    config = _read_dense(settings, qk_norm="head" if settings["use_qk_norm"] else None, attention_gate=gate)
    return replace(config, qkv_bias=True, output_bias=True) if gate and settings["qkv_bias"] else config


def _read_qwen2_moe(settings: Settings) -> ModelConfig:
    return usual.read(settings, lambda layer: layer % 2 == 0 and layer < settings["max_window_layers"])


def _write(config: ModelConfig) -> Settings:
    return usual.write(config) | {"intermediate_size": config.layer(0).ffn_width}


QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={**_DEFAULTS, **_BY_LAYER},
    read=partial(_read_dense, qkv_bias=True),
    write=_write,
    tensors=llama.TENSORS,
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={**_DEFAULTS, **_BY_LAYER, "head_dim": 128, "attention_bias": False, **_GATES},
    read=_read_qwen3,
    write=lambda config: {key: value for key, value in _write(config).items() if key not in _GATES},
    tensors=(
        Stored(f"{llama.LAYER}.self_attn.q_proj", ".attention.q .attention.gate", groups="kv_heads"),
        *llama.TENSORS,
    ),
)

QWEN2_MOE = replace(
    QWEN2,
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    defaults={
        **_DEFAULTS,
        **_BY_LAYER,
        **_SPARSE,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 5632,
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    read=_read_qwen2_moe,
    tensors=(
        *llama.TENSORS,
        *EXPERT_TENSORS,
        Stored(f"{llama.LAYER}.mlp.shared_expert.gate_proj", ".ffn.shared.gate"),
        Stored(f"{llama.LAYER}.mlp.shared_expert.up_proj", ".ffn.shared.up"),
        Stored(f"{llama.LAYER}.mlp.shared_expert.down_proj", ".ffn.shared.down"),
        Stored(f"{llama.LAYER}.mlp.shared_expert_gate", ".ffn.shared_gate"),
    ),
)

QWEN3_MOE = replace(
    QWEN2,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults={
        **_DEFAULTS,
        **_SPARSE,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "attention_bias": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    aliases=(("num_local_experts", "num_experts"),),
    read=partial(usual.read, qk_norm="head"),
    tensors=(*llama.TENSORS, *EXPERT_TENSORS),
)
