"""Granite MoE: like Mixtral, with constant multipliers on embeddings, attention, residuals and logits."""

from . import llama
from .family import Family, Stored
from .mixture import fused_experts

_MIXTURE = f"{llama.LAYER}.block_sparse_moe"

GRANITE_MOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    defaults={
        **llama.DEFAULTS,
        "attention_bias": False,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    },
    tensors=(
        *llama.TENSORS,
        Stored(f"{_MIXTURE}.router.layer", ".ffn.router"),
        Stored(f"{_MIXTURE}.input_linear.weight", ".ffn.experts.gate .ffn.experts.up"),
        Stored(f"{_MIXTURE}.output_linear.weight", ".ffn.experts.down"),
        Stored(f"{_MIXTURE}.router", ".ffn.router"),
        *fused_experts("block_sparse_moe"),
    ),
)
