"""What the mixture-of-experts families share."""

from dataclasses import replace

from ...models.config import Experts, ModelConfig
from .family import Settings, Stored
from .llama import LAYER


def with_experts(config: ModelConfig, settings: Settings, *, renormalise: bool) -> ModelConfig:
    step, listed = settings.get("decoder_sparse_step", 1), settings.get("mlp_only_layers") or ()
    dense = tuple(layer for layer in range(config.layers) if layer in listed or (layer + 1) % step)
    count = settings["num_experts" if "num_experts" in settings else "num_local_experts"]
    if count == 0 or len(dense) == config.layers:
        return config
    experts = Experts(
        count=count,
        top_k=settings["num_experts_per_tok"],
        width=settings.get("moe_intermediate_size", settings["intermediate_size"]),
        renormalise=renormalise,
        shared_width=settings.get("shared_expert_intermediate_size"),
        dense_layers=dense,
    )
    return replace(config, experts=experts)


def write_experts(config: ModelConfig) -> Settings:
    if (experts := config.experts) is None:
        return {}
    return {
        "num_experts": experts.count,
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.top_k,
        "intermediate_size": config.ffn_width if experts.dense_layers else experts.width,
        "moe_intermediate_size": experts.width,
        "shared_expert_intermediate_size": experts.shared_width,
        "norm_topk_prob": experts.renormalise,
        "mlp_only_layers": list(experts.dense_layers),
    }


def each_expert(module: str, gate: str, up: str, down: str) -> tuple[Stored, ...]:
    """A tensor for each expert, as most published files have them."""
    return tuple(
        Stored(f"{LAYER}.{module}.experts.{{expert}}.{name}.weight", f".ffn.experts.{part}")
        for name, part in ((gate, "gate"), (up, "up"), (down, "down"))
    )


def fused_experts(module: str) -> tuple[Stored, ...]:
    return (
        Stored(f"{LAYER}.{module}.experts.gate_up_proj", ".ffn.experts.gate .ffn.experts.up"),
        Stored(f"{LAYER}.{module}.experts.down_proj", ".ffn.experts.down"),
    )


EXPERT_TENSORS = (
    Stored(f"{LAYER}.mlp.gate", ".ffn.router"),
    *each_expert("mlp", "gate_proj", "up_proj", "down_proj"),
    *fused_experts("mlp"),
)
