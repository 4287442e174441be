"""Rotary settings, in the old spelling (`rope_theta`, `rope_scaling`) and the new (`rope_parameters`)."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...models.config import ModelConfig, Rotary
from ...models.errors import HeadwiseError
from .keys import Settings
from .window import LAYER_TYPES

ROPE_DEFAULTS = {
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
    "original_max_position_embeddings": None,
}


def rope_settings(settings: Settings) -> Settings:
    return settings["rope_scaling"] or settings["rope_parameters"] or {}


def rope_type(rope: Settings) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def read_rope(settings: Settings) -> Rotary:
    rope = rope_settings(settings)
    if any(isinstance(value, dict) for value in rope.values()):
        raise HeadwiseError("rope settings that differ by layer type are not supported in this family")
    plain = Rotary(theta=rope.get("rope_theta", settings["rope_theta"]))
    if "partial_rotary_factor" in settings:
        fraction = rope.get("partial_rotary_factor", settings["partial_rotary_factor"])
        plain = replace(plain, fraction=fraction)
    context = settings["max_position_embeddings"]
    original = settings["original_max_position_embeddings"] or rope.get(
        "original_max_position_embeddings", context
    )
    kind = rope_type(rope)
    stretched = partial(replace, plain, scaling=kind, original_context=original)
    match kind:
        case "default":
            return plain
        case "linear":
            return replace(plain, scaling="linear", factor=rope["factor"])
        case "proportional":
            slowed = {"scaling": "linear", "factor": rope["factor"]} if rope.get("factor", 1) != 1 else {}
            return Rotary(
                theta=plain.theta, turning=rope.get("partial_rotary_factor", plain.fraction), **slowed
            )
        case "llama3":
            return stretched(
                factor=rope["factor"],
                slow_turns=rope["low_freq_factor"],
                fast_turns=rope["high_freq_factor"],
            )
        case "yarn":
            factor = rope.get("factor") or context / original
            return stretched(
                factor=factor,
                slow_turns=rope.get("beta_slow") or 1.0,
                fast_turns=rope.get("beta_fast") or 32.0,
                round_bands=rope.get("truncate", True),
                amplitude=rope.get("attention_factor") or _yarn_amplitude(rope, factor),
            )
        case "longrope":
            factor = rope.get("factor") or context / original
            return stretched(
                short_factors=tuple(rope["short_factor"]),
                long_factors=tuple(rope["long_factor"]),
                amplitude=rope.get("attention_factor") or _longrope_amplitude(factor, original),
            )
    raise HeadwiseError(
        f"the rope type {kind!r} is not supported; these are: default, linear, llama3, yarn, longrope, "
        "proportional"
    )


def _longrope_amplitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_context, 2)))


def yarn_growth(factor: float) -> float:
    """What YaRN adds to an amplitude of 1, for each unit of `mscale`."""
    return 0.1 * math.log(max(factor, 1))


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    growth = yarn_growth(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def read_by_layer_type(
    read: Callable[[Settings], ModelConfig], settings: Settings, sliding_theta: float
) -> ModelConfig:
    """`read(settings)`, where the layers with full attention and those with a window each have their rope.

    In the old spelling, the scaling and `rope_theta` are those of the former.
    """
    by_type = settings["rope_parameters"] or {}
    if not by_type.keys() <= set(LAYER_TYPES):
        raise HeadwiseError(f"this family's rope_parameters must be given for {' and '.join(LAYER_TYPES)}")
    full, sliding = (by_type.get(kind) or {} for kind in LAYER_TYPES)
    full = {**full, **(settings["rope_scaling"] or {})}
    settings = {**settings, "rope_scaling": None}
    config = read(settings | {"rope_parameters": full})
    rotary = read_rope(settings | {"rope_parameters": {"rope_theta": sliding_theta} | sliding})
    return replace(config, window_rotary=rotary) if config.window and rotary != config.rotary else config


def write_rope_by_layer_type(config: ModelConfig) -> Settings:
    """In the new spelling, and for transformers 4 as much of it as the old can say."""
    full = config.rotary or Rotary()
    sliding = config.window_rotary or full
    by_type = {
        kind: _scaling(rotary, config.context) | {"rope_theta": rotary.theta}
        for kind, rotary in zip(LAYER_TYPES, (full, sliding), strict=True)
    }
    return {"rope_parameters": by_type, "rope_local_base_freq": sliding.theta}


def _scaling(rotary: Rotary, context: int) -> dict[str, Any]:
    if rotary.turning != 1:
        return {"rope_type": "proportional", "partial_rotary_factor": rotary.turning, "factor": rotary.factor}
    if rotary.scaling == "none":
        return {"rope_type": "default"}
    if original := rotary.longest_short_text:  # Phi-3 in transformers 4 takes these three keys and no other
        factors = {"short_factor": list(rotary.short_factors), "long_factor": list(rotary.long_factors)}
        is_usual = rotary.amplitude == _longrope_amplitude(context / original, original)
        return {"type": "longrope", **factors} | ({} if is_usual else {"attention_factor": rotary.amplitude})
    scaling: dict[str, Any] = {"rope_type": rotary.scaling, "factor": rotary.factor}
    if rotary.original_context is not None:
        scaling["original_max_position_embeddings"] = rotary.original_context
    if rotary.scaling == "llama3":
        scaling |= {"low_freq_factor": rotary.slow_turns, "high_freq_factor": rotary.fast_turns}
    if rotary.scaling == "yarn":
        scaling |= {"beta_slow": rotary.slow_turns, "beta_fast": rotary.fast_turns}
        scaling |= {"truncate": rotary.round_bands, "attention_factor": rotary.amplitude}
    return scaling


def write_rope(config: ModelConfig) -> Settings:
    """In the old spelling, which transformers 4 and 5 both read."""
    rotary = config.rotary or Rotary()
    outside = {"original_max_position_embeddings": rotary.original_context}  # where Phi-3 has it
    return {
        **(outside if rotary.scaling == "longrope" else {}),
        "rope_theta": rotary.theta,
        "partial_rotary_factor": rotary.fraction,
        "rope_scaling": None if rotary.scaling == "none" else _scaling(rotary, config.context),
    }
