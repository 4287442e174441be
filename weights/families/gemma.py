"""Gemma 2 and 3 norm both sides of each sublayer. Gemma 2 caps scores and logits; Gemma 3 has a QK-norm."""

from dataclasses import replace
from functools import partial

from ...models.config import ModelConfig
from . import llama, usual
from .family import Family, Stored
from .keys import Settings
from .multimodal import text_settings, text_tensors
from .rope import read_by_layer_type, write_rope_by_layer_type

_DEFAULTS = {
    **{key: value for key, value in llama.DEFAULTS.items() if key != "hidden_act"},
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256.0,
    "sliding_window": 4096,
    "layer_types": None,
}


def _read(settings: Settings, full_every: int) -> ModelConfig:
    return usual.read(
        settings,
        lambda layer: (layer + 1) % full_every > 0,
        norm_placement="both",
        norm_offset=1.0,
        attention_scale=settings["query_pre_attn_scalar"] ** -0.5,
        embedding_scale=settings["hidden_size"] ** 0.5,
    )


def _read_gemma3(settings: Settings) -> ModelConfig:
    read = partial(_read, full_every=settings["sliding_window_pattern"])
    return replace(read_by_layer_type(read, settings, settings["rope_local_base_freq"]), qk_norm="head")


def _write(config: ModelConfig) -> Settings:
    scalar = round((config.first_attention.score_scale or 1) ** -2)
    return usual.write(config, needs_window=True) | {"query_pre_attn_scalar": scalar}


GEMMA2 = Family(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    defaults={**_DEFAULTS, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    read=lambda settings: _read(settings, 2),
    write=_write,
    heads_divide_width=True,
    tensors=(
        *llama.PROJECTIONS,
        Stored(f"{llama.LAYER}.input_layernorm", ".attention_norm"),
        Stored(f"{llama.LAYER}.post_attention_layernorm", ".attention_output_norm"),
        Stored(f"{llama.LAYER}.pre_feedforward_layernorm", ".ffn_norm"),
        Stored(f"{llama.LAYER}.post_feedforward_layernorm", ".ffn_output_norm"),
    ),
)

GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    defaults={
        **_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000.0,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
    },
    read=_read_gemma3,
    write=lambda config: {**_write(config), **write_rope_by_layer_type(config)},
    part_of=("gemma3", partial(text_settings, tie_word_embeddings=True, final_logit_softcapping=None)),
    prepare=text_tensors,
)
