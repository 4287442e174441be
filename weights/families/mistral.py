"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from dataclasses import replace

from ...models.config import ModelConfig
from . import llama, usual
from .family import Family, Stored
from .keys import Settings
from .mixture import EXPERT_TENSORS, each_expert, fused_experts

_DEFAULTS = {
    **llama.DEFAULTS,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
}


def _write(config: ModelConfig) -> Settings:
    """Mistral's own files list no layers, since all have the window."""
    return usual.write(config) | ({} if config.full_attention_layers else {"layer_types": None})


MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    defaults={**_DEFAULTS, "sliding_window": 4096, "layer_types": None},
    write=_write,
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
    tensors=(
        *llama.TENSORS,
        Stored(f"{llama.LAYER}.block_sparse_moe.gate", ".ffn.router"),
        *each_expert("block_sparse_moe", "w1", "w3", "w2"),
        *fused_experts("block_sparse_moe"),
        *EXPERT_TENSORS,
    ),
)
