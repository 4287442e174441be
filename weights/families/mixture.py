"""The tensors that the mixture-of-experts families share."""

from .family import Stored
from .llama import LAYER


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
