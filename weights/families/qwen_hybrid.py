"""Qwen3-Next and Qwen3.5: gated DeltaNet in three layers of four, and gated attention in the rest."""

from dataclasses import replace
from functools import partial

from ...models.config import ModelConfig
from . import llama, usual
from .family import Family, Stored
from .hybrid import DELTA_KEYS, RATES, mixer_tensors, read_mixers, read_sizes, write_hybrid
from .keys import Settings
from .multimodal import text_settings, text_tensors
from .qwen import QWEN2, QWEN2_MOE

_DEFAULTS = {
    **llama.DEFAULTS,
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 12288,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    **dict(zip(DELTA_KEYS.values(), (32, 16, 128, 128, 4), strict=True)),
}
_SPARSE = {
    **_DEFAULTS,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_delta = partial(mixer_tensors, "linear_attn", "delta")
_TENSORS = (
    Stored(f"{llama.LAYER}.self_attn.q_proj", ".attention.q .attention.gate", groups="heads"),
    *QWEN2_MOE.tensors,
    *_delta(
        {"conv1d": "q_convolution k_convolution v_convolution", "norm": "norm", "out_proj": "output"} | RATES
    ),
)


def _read(settings: Settings) -> ModelConfig:
    mixers = read_mixers(settings, "delta", lambda at: (at + 1) % settings["full_attention_interval"] == 0)
    parts = {"qk_norm": "head", "attention_gate": "element", "norm_offset": 1.0}
    return usual.read(settings, mixers=mixers, recurrent=read_sizes(settings, DELTA_KEYS), **parts)


QWEN3_5 = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    defaults=_DEFAULTS,
    read=_read,
    write=lambda config: {**QWEN2.write(config), **write_hybrid(config, DELTA_KEYS)},
    tensors=(
        *_TENSORS,
        *_delta({"in_proj_qkv": "q k v", "in_proj_z": "gate", "in_proj_b": "write", "in_proj_a": "step"}),
    ),
    prepare=text_tensors,
    part_of=("qwen3_5", partial(text_settings, tie_word_embeddings=False)),
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    defaults=_SPARSE,
    part_of=("qwen3_5_moe", partial(text_settings, tie_word_embeddings=False)),
)

QWEN3_NEXT = replace(
    QWEN3_5,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    defaults={
        **_SPARSE,
        "vocab_size": 151936,
        "num_hidden_layers": 48,
        "intermediate_size": 5632,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    write=lambda config: {"num_experts": 0, **QWEN3_5.write(config)},
    tensors=(*_TENSORS, *_delta({"in_proj_qkvz": "q k v gate", "in_proj_ba": "write step"}, "kv_heads")),
    part_of=None,
)
