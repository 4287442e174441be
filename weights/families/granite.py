"""Granite: like Llama or Mixtral, with multipliers on embeddings, attention, residuals and logits."""

from . import llama
from .family import Family, Stored
from .mixture import fused_experts

_MIXTURE = f"{llama.LAYER}.block_sparse_moe"
_DEFAULTS = {
    **llama.DEFAULTS,
    "attention_bias": False,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}

GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    defaults={**_DEFAULTS, "mlp_bias": False},
    tensors=llama.TENSORS,
)

GRANITE_MOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    defaults={**_DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2},
    tensors=(
        *llama.TENSORS,
        Stored(f"{_MIXTURE}.router.layer", ".ffn.router"),
        Stored(f"{_MIXTURE}.input_linear.weight", ".ffn.experts.gate .ffn.experts.up"),
        Stored(f"{_MIXTURE}.output_linear.weight", ".ffn.experts.down"),
        Stored(f"{_MIXTURE}.router", ".ffn.router"),
        *fused_experts("block_sparse_moe"),
    ),
)
