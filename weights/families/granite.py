"""Granite MoE: like Mixtral, with constant multipliers on embeddings, attention, residuals and logits."""

from dataclasses import replace

from ...models.config import ModelConfig
from . import llama
from .family import Family, Settings, Stored
from .mixture import fused_experts, with_experts, write_experts


def _read(settings: Settings) -> ModelConfig:
    return replace(
        with_experts(llama.read(settings), settings, renormalise=True),
        embedding_scale=settings["embedding_multiplier"],
        attention_scale=settings["attention_multiplier"],
        residual_scale=settings["residual_multiplier"],
        logit_divisor=settings["logits_scaling"],
    )


def _write(config: ModelConfig) -> Settings:
    return {
        **llama.write(config),
        **write_experts(config),
        "embedding_multiplier": config.embedding_scale,
        "attention_multiplier": config.score_scale,
        "residual_multiplier": config.residual_scale,
        "logits_scaling": config.logit_divisor,
    }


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
    read=_read,
    write=_write,
    prefix="model.",
    tensors=(
        *llama.TENSORS,
        Stored(f"{_MIXTURE}.router.layer", ".ffn.router"),
        Stored(f"{_MIXTURE}.input_linear.weight", ".ffn.experts.gate .ffn.experts.up"),
        Stored(f"{_MIXTURE}.output_linear.weight", ".ffn.experts.down"),
        Stored(f"{_MIXTURE}.router", ".ffn.router"),
        *fused_experts("block_sparse_moe"),
    ),
)
