"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from dataclasses import replace

from ...models.config import ModelConfig
from . import llama
from .family import Family, Settings, Stored
from .mixture import EXPERT_TENSORS, each_expert, fused_experts, with_experts, write_experts
from .window import with_window, write_window

_DEFAULTS = {
    **llama.DEFAULTS,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
}


def _read(settings: Settings) -> ModelConfig:
    return with_window(llama.read(settings), settings)


def _write(config: ModelConfig) -> Settings:
    window = write_window(config, by_layer=bool(config.full_attention_layers))
    return {**llama.write(config), **window, **write_experts(config)}


MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    defaults={**_DEFAULTS, "sliding_window": 4096, "layer_types": None},
    read=_read,
    write=_write,
    prefix="model.",
    tensors=llama.TENSORS,
)

MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={
        **_DEFAULTS,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    aliases=(("num_experts", "num_local_experts"),),
    read=lambda settings: with_experts(_read(settings), settings, renormalise=True),
    tensors=(
        *llama.TENSORS,
        Stored(f"{llama.LAYER}.block_sparse_moe.gate", ".ffn.router"),
        *each_expert("block_sparse_moe", "w1", "w3", "w2"),
        *fused_experts("block_sparse_moe"),
        *EXPERT_TENSORS,
    ),
)
