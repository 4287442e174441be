"""Gemma 2 and 3 norm both sides of each sublayer. Gemma 2 caps scores and logits; Gemma 3 has a QK-norm."""

import re
from dataclasses import replace
from functools import partial

from ...models.config import ModelConfig
from ..files.tensor_files import Tensors
from . import llama, usual
from .family import Family, Stored
from .keys import Settings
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
    scalar = round((config.score_scale or 1) ** -2)
    return usual.write(config, needs_window=True) | {"query_pre_attn_scalar": scalar}


def _text_settings(published: Settings) -> Settings:
    """As in transformers, the whole model says whether the head is tied, and caps no logits."""
    shared = {key: value for key, value in published.items() if key.endswith(("_token_id", "_embeddings"))}
    whole = {"tie_word_embeddings": True, "final_logit_softcapping": None} | shared
    return {**(published.get("text_config") or {}), **whole}


def _text_tensors(tensors: Tensors, _: ModelConfig) -> Tensors:
    """A checkpoint that also sees images has its text model under a longer name."""
    return {
        re.sub(r"^(model\.)?language_model\.(model\.)?", "", name): read
        for name, read in tensors.items()
        if not re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name)
    }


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
    part_of=("gemma3", _text_settings),
    prepare=_text_tensors,
)
