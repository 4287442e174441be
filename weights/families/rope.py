"""Rotary settings, in the old spelling (`rope_theta`, `rope_scaling`) and the new (`rope_parameters`)."""

import math
from dataclasses import replace
from typing import Any

from ...models.config import ModelConfig, Rotary
from ...models.errors import HeadwiseError
from .family import Settings

ROPE_DEFAULTS = {
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "original_max_position_embeddings": None,
}


def read_rope(settings: Settings) -> Rotary:
    rope = settings["rope_scaling"] or settings["rope_parameters"] or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise HeadwiseError("rope settings that differ by layer type are not supported")
    plain = Rotary(theta=rope.get("rope_theta", settings["rope_theta"]))
    if "partial_rotary_factor" in settings:
        fraction = rope.get("partial_rotary_factor", settings["partial_rotary_factor"])
        plain = replace(plain, fraction=fraction)
    context = settings["max_position_embeddings"]
    original = settings["original_max_position_embeddings"] or rope.get(
        "original_max_position_embeddings", context
    )
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return plain
        case "linear":
            return replace(plain, scaling="linear", factor=rope["factor"])
        case "llama3":
            return replace(
                plain,
                scaling="llama3",
                factor=rope["factor"],
                original_context=original,
                slow_turns=rope["low_freq_factor"],
                fast_turns=rope["high_freq_factor"],
            )
        case "yarn":
            factor = rope.get("factor") or context / original
            return replace(
                plain,
                scaling="yarn",
                factor=factor,
                original_context=original,
                slow_turns=rope.get("beta_slow") or 1.0,
                fast_turns=rope.get("beta_fast") or 32.0,
                round_bands=rope.get("truncate", True),
                amplitude=rope.get("attention_factor") or _yarn_amplitude(rope, factor),
            )
        case other:
            raise HeadwiseError(
                f"the rope type {other!r} is not supported; these are: default, linear, llama3, yarn"
            )


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def write_rope(config: ModelConfig) -> Settings:
    """In the old spelling, which transformers 4 and 5 both read."""
    rotary = config.rotary or Rotary()
    scaling: dict[str, Any] = {"rope_type": rotary.scaling, "factor": rotary.factor}
    if rotary.original_context is not None:
        scaling["original_max_position_embeddings"] = rotary.original_context
    if rotary.scaling == "llama3":
        scaling |= {"low_freq_factor": rotary.slow_turns, "high_freq_factor": rotary.fast_turns}
    if rotary.scaling == "yarn":
        scaling |= {"beta_slow": rotary.slow_turns, "beta_fast": rotary.fast_turns}
        scaling |= {"truncate": rotary.round_bands, "attention_factor": rotary.amplitude}
    return {
        "rope_theta": rotary.theta,
        "partial_rotary_factor": rotary.fraction,
        "rope_scaling": None if rotary.scaling == "none" else scaling,
    }
